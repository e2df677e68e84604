#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Moves the process out of all of the job's cgroups. Slurm then neither waits for it nor kills it. */
bool cgroups_leave_job(pid_t pid);

/*
 * pymon's memory must not count against the job's request. Under cgroup v1 the keeper leaves the
 * memory cgroup alone. Under v2 a process has one cgroup for everything, so the limit of the whole
 * job is raised instead. Each step keeps its own limit.
 */
bool cgroups_leave_v1_memory(pid_t pid);
/* In bytes. 0 under v1, and where there is no limit. */
long long cgroups_v2_memory_limit(void);
bool cgroups_v2_add_room_to(long long limit);
