#pragma once

#include <slurm/spank.h>

/* Inside a step, an error goes to the job's stderr as well as to slurmd's log. */
#define log_error(format, ...) slurm_error("gpu-monitor: " format, ##__VA_ARGS__)
#define log_for_admin(format, ...) slurm_info("gpu-monitor: " format, ##__VA_ARGS__)
