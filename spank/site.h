#pragma once

#include <stdbool.h>

/* What slurm.conf says, as this slurmstepd has it in memory. Only the epilog's limit may take the file. */

/* NULL if it is not known. */
const char *site_cluster_name(void);

/* With PrologFlags=RunInJob, Slurm calls neither the plugin's prolog nor its epilog. */
bool site_skips_epilog(void);

/* With PrologFlags=Alloc or Contain, the controller starts the prolog. Otherwise a step does. */
bool site_runs_prolog_at_allocation(void);

/* How long Slurm lets the plugin's work after a job last, before it drains the node. */
int site_epilog_limit_ms(void);

bool site_schedules_gpus(void);
bool site_uses_nss_slurm(void);
