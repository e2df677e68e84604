#pragma once

#include "job.h"

/*
 * A monitored job's record on this node: a folder that only root can enter.
 * Functions that fail leave the cause in errno.
 */

/* Succeeds too if another step got there first; its record then stands. */
bool record_create(spank_t spank, const struct settings *settings, const struct environment *environment);

/* Returns a descriptor of the folder, or -1. ENOENT: the job is not monitored. */
int record_open(spank_t spank, const struct settings *settings);
void record_remove(spank_t spank, const struct settings *settings);

int record_open_environment(int record);
bool record_read_environment(int record, struct environment *environment);
bool record_add_environment(int record, const struct environment *more);

/* Slurm tells a step the job's groups, but not the epilog. Free the groups that are read. */
bool record_keep_user(int record, const struct user *user);
bool record_read_user(int record, struct user *user);

/* The FIFOs are described in keeper/keeper.h. Each call gives a description that locks on its own. */
int record_open_lock(int record);
int record_open_courier(int record);
int record_open_notices(int record);
