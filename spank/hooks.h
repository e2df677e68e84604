#pragma once

#include <slurm/spank.h>

#include "settings.h"

/* prolog.c and epilog.c: once per job and node, each in a process of its own. */
void prolog_run(spank_t spank, const struct settings *settings);
void epilog_run(spank_t spank, const struct settings *settings);

/* step.c: in the slurmstepd of each step, the extern one too. */
void step_prepare(spank_t spank, const struct settings *settings);
void step_task_forked(spank_t spank, const struct settings *settings);
void step_task_exited(spank_t spank);
void step_finish(spank_t spank, const struct settings *settings);

/* client.c: in sbatch, salloc and srun. */
void client_prepare(void);
void client_step_starts(spank_t spank);
void client_finish(const struct settings *settings);
