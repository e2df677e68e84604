#pragma once

#include <limits.h>
#include <slurm/spank.h>

#include "settings.h"

enum wish { WISH_UNSAID, WISH_ON, WISH_OFF };

/* What the user asked for. The interval is always within the site's limits. */
struct request {
	enum wish wish;
	int64_t interval_ms;
	char dir[PATH_MAX];
	enum stacks stacks;
	enum wish report;
	char idle[32]; /* As typed, or "" */
};

#define OPTION_VARIABLE "SLURM_SPANK__SLURM_SPANK_OPTION_gpu_monitor_"

void options_register(spank_t spank, const struct settings *settings);

/* On a node: in the prolog, or in a step once its options have been processed. */
const struct request *options_on_node(spank_t spank, const struct settings *settings);

/* Whether the job is to end with a report: by its flag, or else by the site's default. */
bool options_want_report(void);
/* In srun and salloc, once the options have been processed */
enum wish options_report_flag(void);

/* Exported, so that the manual page has the text of `sbatch --help`. The list ends with NULL. */
struct spank_option *const *gpu_monitor_options(void);
