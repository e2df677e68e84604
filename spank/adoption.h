#pragma once

#include <slurm/spank.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct extern_step {
	int socket;
	uint16_t protocol;
};

/* Fails at once where the job has no extern step. Close the socket afterwards. */
bool adoption_connect(spank_t spank, struct extern_step *step);

/* Moves the process into the extern step, which then accounts for it and ends it. */
bool adoption_add(pid_t pid, void *extern_step);

/* With PrologFlags=RunInJob, Slurm calls neither the plugin's prolog nor its epilog. */
bool adoption_site_skips_epilog(void);
