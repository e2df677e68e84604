/* gpu-load: a stand-in for a CUDA program. It declares a load on simulated GPUs, and waits. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "command.h"
#include "host_load.h"
#include "loads.h"
#include "replay.h"

enum setting {
    SET_UTIL, SET_MEMORY, SET_GROW, SET_ON, SET_EVERY, SET_POWER, SET_SM_ACTIVE, SET_OCCUPANCY,
    SET_TENSOR, SET_MEMORY_UTIL, SET_DRAM, SET_PCIE, SET_NVLINK,
    SET_CPU_THREADS, SET_RAM, SET_READ, /* the host's */
    SET_SECONDS, SET_SPEED, SETTINGS
};

static const struct {
    const char *flag;
    double least, most;
    const char *help;
} FLAGS[SETTINGS] = {
    [SET_UTIL] = {"--util", 0, 100, "utilisation while on, in percent (100)"},
    [SET_MEMORY] = {"--memory-mib", 0, 1e9, "memory held on each GPU (1024)"},
    [SET_GROW] = {"--grow-mib-s", 0, 1e9, "growth of that memory"},
    [SET_ON] = {"--on", 0.001, 1e9, "seconds that a burst lasts"},
    [SET_EVERY] = {"--every", 0.001, 1e9, "seconds from one burst's start to the next"},
    [SET_POWER] = {"--power", 1, 1e4, "watts while on (follows --util)"},
    [SET_SM_ACTIVE] = {"--sm-active", 0, 100, "SM activity, in percent (follows the power)"},
    [SET_OCCUPANCY] = {"--occupancy", 0, 100, "SM occupancy, in percent (half the activity)"},
    [SET_TENSOR] = {"--tensor", 0, 100, "tensor activity, in percent (0.6 of the activity)"},
    [SET_MEMORY_UTIL] = {"--memory-util", 0, 100, "time that memory is busy, in percent (follows the power)"},
    [SET_DRAM] = {"--dram", 0, 100, "memory bandwidth in use, in percent (0.8 of --memory-util)"},
    [SET_PCIE] = {"--pcie-mib-s", 0, 1e6, "received over PCIe; a quarter as much is sent"},
    [SET_NVLINK] = {"--nvlink-mib-s", 0, 1e6, "sent over NVLink; 0.9 as much is received"},
    [SET_CPU_THREADS] = {"--cpu-threads", 0, 1024, "real threads that spin"},
    [SET_RAM] = {"--ram-mib", 0, 1e9, "real memory held"},
    [SET_READ] = {"--read-mib-s", 0, 1e6, "real reads from a scratch file in TMPDIR"},
    [SET_SECONDS] = {"--seconds", 0, 1e9, "when to exit (never)"},
    [SET_SPEED] = {"--speed", 0.001, 1e6, "how many times faster --replay goes than its log (1)"},
};

static double values[SETTINGS];
static bool given[SETTINGS];
static const char *replayed;

static double setting(enum setting which, double otherwise)
{
    return given[which] ? values[which] : otherwise;
}

static bool any_given(enum setting first, enum setting last)
{
    return memchr(&given[first], true, last - first + 1);
}

static _Noreturn void usage(FILE *stream, int status)
{
    fputs("Usage: gpu-load [OPTION NUMBER]...\n"
          "Loads the simulated GPUs in CUDA_VISIBLE_DEVICES, or all visible ones.\n\n", stream);
    for (int which = 0; which < SETTINGS; which++)
        fprintf(stream, "  %-16s%s\n", FLAGS[which].flag, FLAGS[which].help);
    fprintf(stream, "  %-16s%s\n", "--replay FILE", "take the load from a CSV file of readings");
    exit(status);
}

static void parse_arguments(int argc, char **argv)
{
    struct option options[SETTINGS + 3] = {[SETTINGS] = {"help", no_argument, NULL, SETTINGS},
                                           {"replay", required_argument, NULL, 'r'}};
    for (int which = 0; which < SETTINGS; which++)
        options[which] = (struct option){FLAGS[which].flag + 2, required_argument, NULL, which};
    for (int which; (which = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (which == SETTINGS)
            usage(stdout, 0);
        if (which == 'r') {
            replayed = optarg;
            continue;
        }
        if (which == '?')
            usage(stderr, BAD_USAGE);
        values[which] = parse_number(FLAGS[which].flag, optarg, FLAGS[which].least, FLAGS[which].most);
        given[which] = true;
    }
    if (optind < argc)
        usage(stderr, BAD_USAGE);
    if (given[SET_ON] != given[SET_EVERY] || values[SET_ON] > values[SET_EVERY])
        errx(BAD_USAGE, "bursts need both --on and a longer --every, as in --on 1 --every 5");
}

static void draft(const struct state *state, struct load *load, struct unit unit, bool has_peers)
{
    static const struct {
        enum rate rate;
        enum setting setting;
    } SETTERS[] = {{UTIL, SET_UTIL}, {POWER, SET_POWER}, {SM_ACTIVE, SET_SM_ACTIVE},
                   {OCCUPANCY, SET_OCCUPANCY}, {TENSOR, SET_TENSOR}, {PCIE_RX, SET_PCIE},
                   {NVLINK_TX, SET_NVLINK}, {MEMORY_UTIL, SET_MEMORY_UTIL}, {DRAM, SET_DRAM}};
    double wanted[RATES] = {0};
    bool is_wanted[RATES] = {false};
    for (size_t i = 0; i < sizeof SETTERS / sizeof *SETTERS; i++) {
        wanted[SETTERS[i].rate] = values[SETTERS[i].setting];
        is_wanted[SETTERS[i].rate] = given[SETTERS[i].setting];
    }
    *load = (struct load){
        .unit = unit, .on = values[SET_ON] * SECOND, .every = values[SET_EVERY] * SECOND,
        .memory_mib = setting(SET_MEMORY, 1024), .grow_mib_s = values[SET_GROW]};
    set_rates(state, load, has_peers, wanted, is_wanted);
}

/* Of two loads that do not fit together, the one that asked last fails. */
static void check_memory(struct state *state, const struct load *own, usec time)
{
    const struct load *last = own->grow_mib_s ? state->loads + state->load_count : own;
    if (!memory_fits(state, own, load_memory_mib(own, time), last))
        exit(1);
}

int main(int argc, char **argv)
{
    parse_arguments(argc, argv);
    struct state *state = require_node();
    struct unit units[MAX_UNITS];
    int count = choose_units(state, units);
    if (count < 0)
        return 1;
    bool host_only = any_given(SET_CPU_THREADS, SET_READ) && !any_given(SET_UTIL, SET_NVLINK);
    if (!count && !host_only)
        errx(1, "no GPU is visible: ask Slurm for one, or check CUDA_VISIBLE_DEVICES");
    if (replayed)
        return replay(state, units, count, replayed, setting(SET_SPEED, 1));

    hold_ram(values[SET_RAM]);
    read_steadily(values[SET_READ]);
    spin_threads(values[SET_CPU_THREADS]);
    struct load drafts[MAX_UNITS] = {0};
    for (int i = 0; i < count; i++)
        draft(state, &drafts[i], units[i], count > 1);
    usec duration = given[SET_SECONDS] ? (usec)(values[SET_SECONDS] * SECOND) : NEVER;
    struct load *loads = start_loads(state, drafts, count, duration);
    if (!loads)
        return 1;
    usec end = count ? loads->end : duration == NEVER ? NEVER : now() + duration;

    bool first = true;
    for (usec time; (time = now()) < end; first = false) {
        for (int i = 0; i < count; i++) {
            loads[i].heartbeat = time;
            if (first || loads[i].grow_mib_s)
                check_memory(state, &loads[i], time);
        }
        sleep_for(end - time < HEARTBEAT ? end - time : HEARTBEAT);
    }
    return 0;
}
