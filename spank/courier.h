#pragma once

#include "job.h"

/*
 * The courier carries a job's rows from the node's spool to the recording's directory, seals them
 * and writes the report. It runs as the user, outside the job's cgroups and as nobody's child, so a
 * file system that traps it holds up neither the job nor the node.
 */

/* Makes the user's directory in the default spool. If that fails, pymon falls back on /var/tmp. */
void courier_prepare_spool(const struct user *user);

/* Does nothing if the record's courier already runs. */
void courier_start(int record, const struct settings *settings, const struct user *user,
		   struct environment *environment);
