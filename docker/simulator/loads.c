#include "loads.h"

#include <err.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What CUDA would count: a GPU under MIG appears only as its slices. */
static int visible_units(const struct state *state, struct unit units[MAX_UNITS])
{
    int gpus[MAX_GPUS], gpu_count = visible_gpus(state, gpus), count = 0;
    for (int i = 0; i < gpu_count; i++) {
        const struct gpu *gpu = &state->gpus[gpus[i]];
        for (int slice = gpu->mig ? 0 : WHOLE; slice < gpu->slice_count; slice++)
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

int choose_units(const struct state *state, struct unit units[MAX_UNITS])
{
    const char *variable = getenv("CUDA_VISIBLE_DEVICES");
    if (!variable)
        return visible_units(state, units);
    /* The last two are how users and Slurm say "none". */
    if (!*variable || strcmp(variable, "-1") == 0 || strcmp(variable, "NoDevFiles") == 0)
        return 0;
    struct unit visible[MAX_UNITS];
    int count = visible_units(state, visible), kept = 0;
    bool chosen[MAX_UNITS] = {false};
    for (char *rest = strdupa(variable), *name; (name = strsep(&rest, ","));) {
        int index = 0;
        while (index < count && !is_called(state, visible[index], index, name))
            index++;
        if (index == count) {
            warnx("'%s' in CUDA_VISIBLE_DEVICES is none of the %d visible GPUs", name, count);
            return -1;
        }
        if (!chosen[index])
            units[kept++] = visible[index];
        chosen[index] = true;
    }
    return kept;
}

/* What is not given follows from the power: a GPU that draws little is computing little. */
void set_rates(const struct state *state, struct load *load, bool has_peers,
               const double wanted[RATES], const bool given[RATES])
{
#define WANTED(rate, otherwise) (given[rate] ? wanted[rate] : (otherwise))
    const struct model *model = model_of(state, load->unit.gpu);
    double *rates = load->rates, util = WANTED(UTIL, 100);
    double range_w = (0.95 * model->limit_w - model->context_w) *
                     (load->unit.slice == WHOLE ? 1 : SLICE_SHARE);
    rates[UTIL] = util;
    rates[POWER] = WANTED(POWER, model->context_w + range_w * util / 100) - model->context_w;
    double work = fmax(0, fmin(util, 100 * rates[POWER] / range_w));
    rates[SM_ACTIVE] = WANTED(SM_ACTIVE, fmax(0.9 * work, WANTED(OCCUPANCY, 0)));
    rates[OCCUPANCY] = WANTED(OCCUPANCY, 0.5 * rates[SM_ACTIVE]);
    rates[TENSOR] = WANTED(TENSOR, 0.6 * rates[SM_ACTIVE]);
    rates[MEMORY_UTIL] = WANTED(MEMORY_UTIL, 0.5 * work);
    rates[DRAM] = WANTED(DRAM, 0.8 * rates[MEMORY_UTIL]);
    rates[PCIE_RX] = WANTED(PCIE_RX, 8 * work);
    rates[PCIE_TX] = rates[PCIE_RX] / 4;
    rates[NVLINK_TX] = WANTED(NVLINK_TX, has_peers ? 100 * work : 0);
    rates[NVLINK_RX] = 0.9 * rates[NVLINK_TX];
#undef WANTED
}

/* As in public recordings of H100s that wait in NCCL. The occupancy is a guess. */
void set_waiting(double wanted[RATES], bool given[RATES])
{
    static const double WAITING[RATES] = {
        [UTIL] = 100, [SM_ACTIVE] = 18, [OCCUPANCY] = 4, [PCIE_RX] = 0.8};
    for (int rate = 0; rate < POWER; rate++) {
        wanted[rate] = given[rate] ? wanted[rate] : WAITING[rate];
        given[rate] = true;
    }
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

struct load *start_loads(struct state *state, const struct load *drafts, int count, usec duration)
{
    int lock = state_lock();
    if (state->load_count + count > MAX_LOADS) {
        close(lock);
        warnx("this node has had its %d loads: run `gpu-sim create`", MAX_LOADS);
        return NULL;
    }
    struct load *loads = &state->loads[state->load_count];
    usec start = now();
    for (int i = 0; i < count; i++) {
        loads[i] = drafts[i];
        loads[i].pid = getpid();
        loads[i].heartbeat = loads[i].start = start;
        loads[i].end = duration == NEVER ? NEVER : start + duration;
        loads[i].index = state->load_count + i;
        if (loads[i].is_burst)
            continue;
        hold_until_death(&loads[i].alive);
        hold_device(state, loads[i].unit.gpu);
        publish_pid(&loads[i]);
    }
    state->load_count += count;
    close(lock);
    return loads;
}

bool memory_fits(struct state *state, const struct load *own, double mib, const struct load *last)
{
    usec time = now();
    for (struct load *load = state->loads; load < last; load++)
        if (load != own && load_is_on(load, own->unit) && load_end(load) > time)
            mib += load_memory_mib(load, time);
    double capacity = capacity_mib(state, own->unit);
    if (mib > capacity)
        warnx("out of memory on %s: %.0f MiB wanted of %.0f", uuid_of(state, own->unit), mib, capacity);
    return mib <= capacity;
}
