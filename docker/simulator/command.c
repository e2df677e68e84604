#include "command.h"

#include <stdlib.h>

double parse_number(const char *what, const char *text, double least, double most)
{
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= least && value <= most))
        errx(BAD_USAGE, "%s must be a number from %.10g to %.10g, not '%s'", what, least, most, text);
    return value;
}

int parse_integer(const char *what, const char *text, int least, int most)
{
    double value = parse_number(what, text, least, most);
    if (value != (int)value)
        errx(BAD_USAGE, "%s must be a whole number, not '%s'", what, text);
    return value;
}

struct state *require_node(void)
{
    struct state *state = state_open();
    if (!state)
        errx(1, "no simulated GPUs in %s: run `gpu-sim create`, or set GPU_SIM_DIR", state_dir());
    return state;
}
