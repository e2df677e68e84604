#pragma once

#include <stdbool.h>

/* What slurm.conf says, as this slurmstepd has it in memory. */

/* NULL if it is not known. */
const char *site_cluster_name(void);

/* With PrologFlags=RunInJob, Slurm calls neither the plugin's prolog nor its epilog. */
bool site_skips_epilog(void);

/* With PrologFlags=Alloc or Contain, the controller starts the prolog. Otherwise a step does. */
bool site_runs_prolog_at_allocation(void);

bool site_schedules_gpus(void);
bool site_uses_nss_slurm(void);
