/* After the job's last step: remove the record, and as the user seal the journals and report. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "child.h"
#include "hooks.h"
#include "log.h"
#include "notices.h"
#include "record.h"
#include "site.h"

/*
 * The node is held meanwhile, and what is not sealed is left to the first reader. Time in which
 * the sealer waits for a CPU on a crowded node does not count, up to the second limit.
 */
#define SEAL_DEADLINE_MS 4000
#define LONGEST_SEALING_MS 30000
#define MARGIN_MS 2000 /* Before Slurm's own limit */

static void log_last_line(int output, const char *job_id, const char *work)
{
	char bytes[16384], text[NOTICE_SIZE];
	ssize_t size = read(output, bytes, sizeof bytes);

	if (size > 0 && bytes[size - 1] == '\n')
		size--;
	if (size <= 0)
		return;
	const char *newline = memrchr(bytes, '\n', (size_t)size);
	const char *line = newline ? newline + 1 : bytes;
	notices_copy_printable(text, line, (size_t)(bytes + size - line));
	log_for_admin("job %s, while %s: %s", job_id, work, text);
}

struct chore {
	char *module;
	int deadline_ms, longest_ms;
	const char *work, *if_late;
};

static const struct chore sealing = {"pymon.store.epilog", SEAL_DEADLINE_MS, LONGEST_SEALING_MS, "sealing",
				     "was not sealed in time; its first reader will finish that"};
static const struct chore reporting = {REPORT_MODULE, REPORT_DEADLINE_MS, REPORT_DEADLINE_MS, "reporting",
				       "did not get its report in time"};

static void run(const struct chore *chore, const struct settings *settings, const struct user *user,
		struct environment *environment, long long end_by_ms)
{
	long long left_ms = end_by_ms - child_clock_ms();
	int longest_ms = left_ms < chore->longest_ms ? (int)left_ms : chore->longest_ms;
	char *argv[] = {(char *)settings->python, "-I", "-m", chore->module, NULL};
	const char *job_id = environment_get(environment, "PYMON_JOB_ID");
	char failure[NOTICE_SIZE];
	struct child child;
	int output[2];

	if (pipe2(output, O_CLOEXEC | O_NONBLOCK) < 0)
		return;
	snprintf(failure, sizeof failure, "cannot run %.300s as the job's user\n", settings->python);
	const struct launch launch = {
		.user = user,
		.argv = argv,
		.environment = environment,
		.fds = {-1, -1, output[1]},
		.failure_line = failure,
	};
	if (!child_start(&launch, &child))
		log_for_admin("job %s: cannot start %s: %m", job_id, chore->work);
	else if (!child_finish_fairly(&child, chore->deadline_ms, longest_ms))
		log_for_admin("job %s %s", job_id, chore->if_late);
	log_last_line(output[0], job_id, chore->work);
	close(output[0]);
	close(output[1]);
}

void epilog_run(spank_t spank, const struct settings *settings)
{
	static struct environment environment;
	long long began_ms = child_clock_ms();
	struct user user = {0};
	int record = record_open(spank, settings);

	if (record < 0)
		return;
	/* There is no user in it if no step ran here, and then nothing was sampled. */
	bool sampled = record_read_environment(record, &environment) && record_read_user(record, &user) &&
		       !job_is_too_young(&environment);
	close(record);
	record_remove(spank, settings);
	if (sampled) {
		/* This may read slurm.conf, which a job that was not recorded must not wait for. */
		long long end_by_ms = began_ms + site_epilog_limit_ms() - MARGIN_MS;
		run(&sealing, settings, &user, &environment, end_by_ms);
		if (environment_get(&environment, REPORT_FILE_VARIABLE))
			run(&reporting, settings, &user, &environment, end_by_ms);
	}
	free(user.groups);
}
