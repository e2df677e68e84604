#pragma once

#include <slurm/spank.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct extern_step {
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

/* Fails at once where the job has no extern step. Close the socket afterwards. */
bool adoption_connect(spank_t spank, struct extern_step *step);

/* Moves the process into the extern step, which then accounts for it and ends it. */
bool adoption_add(pid_t pid, void *extern_step);

/* With PrologFlags=RunInJob, Slurm calls neither the plugin's prolog nor its epilog. */
bool adoption_site_skips_epilog(void);
