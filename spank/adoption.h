#pragma once

#include <slurm/spank.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "environment.h"

/* A connection to the slurmstepd of one of the job's steps. */
struct stepd {
	int socket;
	uint16_t protocol;
};

/*
 * From 23.02 to early 25.05, the extern step watches an adopted pid from a thread that it never joins. If
 * the pid vanishes as the job ends, that thread calls a plugin that is unloaded, and slurmstepd crashes.
 * One build loads into every 25.05, so all of them are taken to have the fault.
 * The extern step reaps none of its own children, so their pids never vanish: only they are safe.
 */
bool adoption_is_safe_from(uint32_t step_id);

/* With contain_spank, the keeper's parent leaves at once. This makes the extern step its heir. */
bool adoption_become_parent(void);

/*
 * Fails at once where the job has no extern step. It also fails from inside a job's PID namespace:
 * the extern step lies outside, and would take our pid for another process's and kill that with the job.
 * Close the socket afterwards.
 */
bool adoption_connect(spank_t spank, struct stepd *extern_step);

/* In an ordinary step: whether the job has a PID namespace, which no process can leave. */
bool stepd_is_in_jobs_namespace(spank_t spank);

/* Moves the process into the extern step, which then accounts for it and ends it. */
bool adoption_add(pid_t pid, void *extern_step);

/* Adds the user's name and home, which under nss_slurm only a running step knows. */
bool stepd_describe_user(spank_t spank, uint32_t step_id, uid_t uid, struct environment *environment);
