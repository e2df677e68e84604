/* gpu-load: a stand-in for a CUDA program. It declares a load on simulated GPUs, and waits. */
#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "command.h"
#include "host_load.h"

enum { MAX_UNITS = MAX_GPUS * SLICES };

enum setting {
    SET_UTIL, SET_MEMORY, SET_GROW, SET_ON, SET_EVERY, SET_POWER, SET_SM_ACTIVE, SET_OCCUPANCY,
    SET_TENSOR, SET_PCIE, SET_NVLINK,
    SET_CPU_THREADS, SET_RAM, SET_READ, /* the host's */
    SET_SECONDS, SETTINGS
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
    [SET_PCIE] = {"--pcie-mib-s", 0, 1e6, "received over PCIe; a quarter as much is sent"},
    [SET_NVLINK] = {"--nvlink-mib-s", 0, 1e6, "sent over NVLink; 0.9 as much is received"},
    [SET_CPU_THREADS] = {"--cpu-threads", 0, 1024, "real threads that spin"},
    [SET_RAM] = {"--ram-mib", 0, 1e9, "real memory held"},
    [SET_READ] = {"--read-mib-s", 0, 1e6, "real reads from a scratch file in TMPDIR"},
    [SET_SECONDS] = {"--seconds", 0, 1e9, "when to exit (never)"},
};

static double values[SETTINGS];
static bool given[SETTINGS];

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
    exit(status);
}

static void parse_arguments(int argc, char **argv)
{
    struct option options[SETTINGS + 2] = {[SETTINGS] = {"help", no_argument, NULL, SETTINGS}};
    for (int which = 0; which < SETTINGS; which++)
        options[which] = (struct option){FLAGS[which].flag + 2, required_argument, NULL, which};
    for (int which; (which = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (which == SETTINGS)
            usage(stdout, 0);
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

/* What CUDA would count: a GPU under MIG appears only as its slices. */
static int visible_units(const struct state *state, struct unit units[MAX_UNITS])
{
    int gpus[MAX_GPUS], gpu_count = visible_gpus(state, gpus), count = 0;
    for (int i = 0; i < gpu_count; i++) {
        bool mig = state->gpus[gpus[i]].mig;
        for (int slice = mig ? 0 : WHOLE; slice < (mig ? SLICES : 0); slice++)
            units[count++] = (struct unit){gpus[i], slice};
    }
    return count;
}

static bool is_called(const struct state *state, struct unit unit, int index, const char *name)
{
    char number[16];
    snprintf(number, sizeof number, "%d", index);
    bool is_uuid = strlen(name) > strlen("GPU-");
    return is_uuid ? strncmp(name, uuid_of(state, unit), strlen(name)) == 0
                   : strcmp(name, number) == 0;
}

static int choose_units(const struct state *state, struct unit units[MAX_UNITS])
{
    int count = visible_units(state, units);
    const char *names = getenv("CUDA_VISIBLE_DEVICES");
    if (!names)
        return count;
    /* The last two are how users and Slurm say "none". */
    if (!*names || strcmp(names, "-1") == 0 || strcmp(names, "NoDevFiles") == 0)
        return 0;
    bool chosen[MAX_UNITS] = {false};
    for (char *rest = strdup(names), *name; (name = strsep(&rest, ","));) {
        int index = 0;
        while (index < count && !is_called(state, units[index], index, name))
            index++;
        if (index == count)
            errx(1, "'%s' in CUDA_VISIBLE_DEVICES is none of the %d visible GPUs", name, count);
        chosen[index] = true;
    }
    int kept = 0;
    for (int index = 0; index < count; index++)
        if (chosen[index])
            units[kept++] = units[index];
    return kept;
}

/* What is not given follows from the power: a GPU that draws little is computing little. */
static void set_rates(struct load *load, const struct model *model, bool has_peers)
{
    double *rates = load->rates, util = setting(SET_UTIL, 100);
    double range_w = (0.95 * model->limit_w - model->context_w) *
                     (load->unit.slice == WHOLE ? 1 : SLICE_SHARE);
    rates[UTIL] = util;
    rates[POWER] = setting(SET_POWER, model->context_w + range_w * util / 100) - model->context_w;
    double work = fmax(0, fmin(util, 100 * rates[POWER] / range_w));
    rates[SM_ACTIVE] = setting(SET_SM_ACTIVE, fmax(0.9 * work, setting(SET_OCCUPANCY, 0)));
    rates[OCCUPANCY] = setting(SET_OCCUPANCY, 0.5 * rates[SM_ACTIVE]);
    rates[TENSOR] = setting(SET_TENSOR, 0.6 * rates[SM_ACTIVE]);
    rates[MEMORY_UTIL] = 0.5 * work;
    rates[DRAM] = 0.4 * work;
    rates[PCIE_RX] = setting(SET_PCIE, 8 * work);
    rates[PCIE_TX] = rates[PCIE_RX] / 4;
    rates[NVLINK_TX] = setting(SET_NVLINK, has_peers ? 100 * work : 0);
    rates[NVLINK_RX] = 0.9 * rates[NVLINK_TX];
}

static void hold_until_death(pthread_mutex_t *mutex)
{
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(mutex, &kind);
    pthread_mutex_lock(mutex);
}

static usec end_from(usec start)
{
    return given[SET_SECONDS] ? start + (usec)(values[SET_SECONDS] * SECOND) : NEVER;
}

/* Returns the first of `count` new loads. */
static struct load *declare(struct state *state, const struct unit *units, int count)
{
    int lock = state_lock();
    if (state->load_count + count > MAX_LOADS)
        errx(1, "this node has had its %d loads: run `gpu-sim create`", MAX_LOADS);
    struct load *loads = &state->loads[state->load_count];
    usec start = now();
    for (int i = 0; i < count; i++) {
        loads[i] = (struct load){
            .unit = units[i], .pid = getpid(),
            .start = start, .heartbeat = start, .end = end_from(start),
            .on = values[SET_ON] * SECOND, .every = values[SET_EVERY] * SECOND,
            .memory_mib = setting(SET_MEMORY, 1024), .grow_mib_s = values[SET_GROW]};
        set_rates(&loads[i], model_of(state, units[i].gpu), count > 1);
        hold_until_death(&loads[i].alive);
    }
    state->load_count += count;
    close(lock);
    return loads;
}

/* Of two loads that do not fit together, the one that asked last fails. */
static void check_memory(struct state *state, const struct load *own, usec time)
{
    double used = 0;
    for (struct load *load = state->loads; load < state->loads + state->load_count; load++)
        if (load_is_on(load, own->unit) && (load <= own || own->grow_mib_s) && load_end(load) > time)
            used += load_memory_mib(load, time);
    if (used > capacity_mib(state, own->unit))
        errx(1, "out of memory on %s: %.0f MiB wanted of %.0f", uuid_of(state, own->unit), used,
             capacity_mib(state, own->unit));
}

int main(int argc, char **argv)
{
    parse_arguments(argc, argv);
    struct state *state = require_node();
    struct unit units[MAX_UNITS];
    int count = choose_units(state, units);
    bool host_only = any_given(SET_CPU_THREADS, SET_READ) && !any_given(SET_UTIL, SET_NVLINK);
    if (!count && !host_only)
        errx(1, "no GPU is visible: ask Slurm for one, or check CUDA_VISIBLE_DEVICES");

    hold_ram(values[SET_RAM]);
    read_steadily(values[SET_READ]);
    spin_threads(values[SET_CPU_THREADS]);
    struct load *loads = declare(state, units, count);
    usec end = count ? loads->end : end_from(now());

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
