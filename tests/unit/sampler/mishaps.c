/* What a test cannot do to the whole machine, done to one process while a file in $MISHAPS exists. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static int is_on(const char *name)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("MISHAPS"), name);
    return access(path, F_OK) == 0;
}

ssize_t pwrite64(int descriptor, const void *data, size_t size, off64_t offset)
{
    __typeof__(pwrite64) *real = dlsym(RTLD_NEXT, "pwrite64");
    while (is_on("stalled"))
        usleep(20000);
    return real(descriptor, data, size, offset);
}

int clock_gettime(clockid_t clock, struct timespec *time)
{
    __typeof__(clock_gettime) *real = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, time);
    if (clock == CLOCK_REALTIME && is_on("clock-back"))
        time->tv_sec -= 3600;
    return result;
}
