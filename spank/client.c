/* In srun and salloc, which run as the user: report on a job that has no output file, as it ends. */
#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "hooks.h"
#include "job.h"
#include "log.h"
#include "site.h"

static struct {
	pid_t pid;
	time_t began;
	bool inherited_flag;
	long outer_job, job;
} client;

static long job_in_environment(void)
{
	const char *id = getenv("SLURM_JOB_ID");

	return id ? atol(id) : 0;
}

void client_prepare(void)
{
	client.pid = getpid();
	client.began = time(NULL);
	client.outer_job = job_in_environment();
	client.inherited_flag = getenv(OPTION_VARIABLE "gpu_monitor_report");
}

void client_step_starts(spank_t spank)
{
	uint32_t job = 0;

	if (client.job || spank_get_item(spank, S_JOB_ID, &job) != ESPANK_SUCCESS)
		return;
	client.job = job;
	if (client.job == client.outer_job && options_report_flag() == WISH_ON && !client.inherited_flag)
		log_error("a step gets no report. Give --gpu-monitor-report to sbatch or salloc.");
}

static void set_number(const char *name, long long number)
{
	char text[24];

	snprintf(text, sizeof text, "%lld", number);
	setenv(name, text, 1);
}

void client_finish(const struct settings *settings)
{
	char *argv[] = {(char *)settings->python, "-I", "-m", "pymon.cli.job_report", NULL};
	/* salloc puts its job's id into its own environment. sbatch does not, so it never reports. */
	long job = spank_context() == S_CTX_LOCAL ? client.job : job_in_environment();
	posix_spawnattr_t attributes;
	sigset_t none;
	pid_t pid;

	if (!job || job == client.outer_job || getpid() != client.pid || !options_want_report())
		return;
	set_number("PYMON_JOB_ID", job);
	set_number("PYMON_BEGAN", client.began);
	setenv("PYMON_CLUSTER", site_cluster_name() ? site_cluster_name() : "", 1);
	setenv(UNASKED_VARIABLE, options_report_flag() == WISH_ON ? "" : "1", 1);
	sigemptyset(&none);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &none);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
	int error = posix_spawn(&pid, argv[0], NULL, &attributes, argv, environ);
	if (error && options_report_flag() == WISH_ON)
		log_error("there is no report: cannot run %s here: %s", argv[0], strerror(error));
	while (!error && waitpid(pid, NULL, 0) < 0 && errno == EINTR)
		continue;
}
