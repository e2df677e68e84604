/* What gpu-load and gpu-sim share. */
#pragma once

#include <err.h>

#include "state.h"

enum { BAD_USAGE = 2 };

/* Each of these exits with a message if it cannot give what is asked. */
double parse_number(const char *what, const char *text, double least, double most);
int parse_integer(const char *what, const char *text, int least, int most);
struct state *require_node(void);
