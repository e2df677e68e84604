/* libgpu-load.so: lets any program load the simulated GPUs from its own process, as CUDA would.
 *
 * The process holds an idle load on each GPU, its context, which has the memory. Each busy spell is
 * a burst within it. Every function returns 0, or says why not on stderr and returns -1. */
#include <err.h>
#include <semaphore.h>
#include <signal.h>
#include <string.h>

#include "loads.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct state *node;
static struct load drafts[MAX_UNITS], *contexts, *bursts, *queued;
static int count, util_pct, power_w;
static double counters[RATES];
static bool counter_is_set[RATES];
static sem_t started;

static int refuse(const char *why)
{
    warnx("%s", why);
    return -1;
}

/* The contexts belong to this thread, so that they outlive the one that asked for them. */
static void *keep_contexts(void *unused)
{
    struct load *own = contexts = start_loads(node, drafts, count, NEVER);
    sem_post(&started);
    for (; own; sleep_for(HEARTBEAT))
        for (int i = 0; i < count; i++)
            own[i].heartbeat = now();
    return NULL;
}

/* The program's signals must not land on our thread. */
static int start_contexts(void)
{
    sigset_t all, before;
    sigfillset(&all);
    sem_init(&started, 0, 0);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, keep_contexts, NULL);
    if (!error) {
        pthread_detach(thread);
        while (sem_wait(&started))
            continue;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? refuse(strerror(error)) : contexts ? 0 : -1;
}

static int open_contexts(int device)
{
    if (contexts)
        return refuse("gpu_load_open may be called once in a process");
    if (!node && !(node = state_open()))
        return refuse("no simulated GPUs: run `gpu-sim create`, or set GPU_SIM_DIR");
    struct unit units[MAX_UNITS];
    int visible = choose_units(node, units);
    if (visible < 0)
        return -1;
    if (!visible || device < -1 || device >= visible)
        return refuse("that GPU is not visible: ask Slurm for one, or check CUDA_VISIBLE_DEVICES");
    count = device < 0 ? visible : 1;
    for (int i = 0; i < count; i++)
        drafts[i] = (struct load){.unit = units[device < 0 ? i : device]};
    return start_contexts();
}

/* With `watts` of 0, the power follows from the utilisation. */
static struct load *start_burst(int percent, int watts, usec duration)
{
    double wanted[RATES];
    bool given[RATES];
    memcpy(wanted, counters, sizeof wanted);
    memcpy(given, counter_is_set, sizeof given);
    wanted[UTIL] = percent;
    wanted[POWER] = watts;
    given[UTIL] = true;
    given[POWER] = watts > 0;
    if (watts)
        set_waiting(wanted, given);
    for (int i = 0; i < count; i++) {
        drafts[i] = (struct load){
            .unit = contexts[i].unit, .is_burst = true, .context = contexts[i].index};
        set_rates(node, &drafts[i], count > 1, wanted, given);
    }
    return start_loads(node, drafts, count, duration);
}

static int set_load(int percent, int watts)
{
    if (percent < 0 || percent > 100)
        return refuse("utilisation must be from 0 to 100");
    if (percent == util_pct && watts == power_w)
        return 0;
    for (int i = 0; bursts && i < count; i++)
        bursts[i].end = now();
    bursts = NULL;
    util_pct = 0;
    if (!percent)
        return 0;
    if (!(bursts = start_burst(percent, watts, NEVER)))
        return -1;
    util_pct = percent;
    power_w = watts;
    return 0;
}

/* Kernels that follow one another without a gap are one burst. */
static int launch(int microseconds)
{
    if (microseconds <= 0)
        return refuse("a kernel must take more than 0 microseconds");
    if (!queued || queued->end <= now())
        return (queued = start_burst(100, 0, microseconds)) ? 0 : -1;
    for (int i = 0; i < count; i++)
        queued[i].end += microseconds;
    return 0;
}

static int set_util(int percent) { return set_load(percent, 0); }

static int spin(int watts)
{
    return watts > 0 ? set_load(100, watts) : refuse("power must be more than 0");
}

static int set_memory(int mib)
{
    if (mib < 0)
        return refuse("memory cannot be negative");
    for (int i = 0; i < count; i++)
        if (!memory_fits(node, &contexts[i], mib, node->loads + node->load_count))
            return -1;
    for (int i = 0; i < count; i++)
        contexts[i].memory_mib = mib;
    return 0;
}

static int set_counter(const char *name, int value)
{
    static const char *const NAMES[RATES] = {
        [MEMORY_UTIL] = "memory-util", [SM_ACTIVE] = "sm-active", [OCCUPANCY] = "occupancy",
        [TENSOR] = "tensor", [DRAM] = "dram", [PCIE_RX] = "pcie-mib-s", [NVLINK_TX] = "nvlink-mib-s"};
    for (int rate = 0; rate < RATES; rate++) {
        if (!NAMES[rate] || strcmp(name, NAMES[rate]) != 0)
            continue;
        counters[rate] = value;
        counter_is_set[rate] = value >= 0;
        int percent = util_pct, watts = power_w;
        set_load(0, 0);
        return set_load(percent, watts);
    }
    return refuse("no such counter: name it as gpu-load's option does, without the dashes");
}

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }

/* A forked child, such as a DataLoader's worker, has no share in its parent's load. */
static void forget_parent(void)
{
    contexts = bursts = queued = NULL;
    util_pct = 0;
    drop_lock();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(take_lock, drop_lock, forget_parent);
}

static int locked(int action(int), int argument)
{
    take_lock();
    int result = contexts || action == open_contexts ? action(argument)
                                                     : refuse("call gpu_load_open first");
    drop_lock();
    return result;
}

/* Opens CUDA's device of this number, or with -1 all that are visible. They start idle and empty. */
int gpu_load_open(int device) { return locked(open_contexts, device); }
/* Keeps them this busy from now on. 0 is idle. */
int gpu_load_set_util(int percent) { return locked(set_util, percent); }
/* Keeps them at 100% and this power from now on, as a rank that waits in a collective does. */
int gpu_load_spin(int watts) { return locked(spin, watts); }
/* Queues a kernel that takes this long, and returns at once, as CUDA does. */
int gpu_load_launch(int microseconds) { return locked(launch, microseconds); }
/* Returns once the queue is empty. Meanwhile it spins on the CPU, as CUDA does by default. */
int gpu_load_synchronize(void)
{
    take_lock();
    usec end = queued ? queued->end : 0;
    drop_lock();
    while (now() < end)
        continue;
    return 0;
}
/* Fixes one counter from now on, whatever the power. With a negative value it follows again. */
int gpu_load_set_counter(const char *name, int value)
{
    take_lock();
    int result = set_counter(name, value);
    drop_lock();
    return result;
}
/* Holds this much on each. If it does not fit, what was held stays. */
int gpu_load_set_memory(int mib) { return locked(set_memory, mib); }
