/*
 * Starts the courier and keepers from the extern step and from ordinary steps, and stops an
 * ordinary step's keeper.
 *
 * With contain_spank, the task hooks run in a short-lived process that shares slurmstepd's memory
 * but not its descriptors. So every descriptor that must last is opened in step_prepare.
 */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <slurm/slurm.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "adoption.h"
#include "cgroups.h"
#include "child.h"
#include "courier.h"
#include "hooks.h"
#include "log.h"
#include "notices.h"
#include "record.h"
#include "site.h"

#define STOP_GRACE_MS 2000

static struct {
	bool has_record;
	bool monitored;
	bool launched;
	uint32_t id;
	uint32_t tasks_left;
	int record;
	int notices;
	int stop_pipe[2];
	struct user user;
	struct environment environment;
	struct child own_keeper;
} step;

/* For a job whose prolog saw no flag, as when only an inner srun has it. */
static bool create_record(spank_t spank, const struct settings *settings, const struct request *request)
{
	static struct environment environment;
	/* Inside srun, SLURM_JOB_GPUS is the batch node's. */
	bool is_batch = step.id == SLURM_BATCH_SCRIPT;
	bool by_default = is_batch && settings->default_on && job_has_gpus(spank);

	if (request->wish != WISH_ON && !by_default)
		return false;
	job_describe(spank, settings, request, is_batch, &environment);
	if (record_create(spank, settings, &environment))
		return true;
	if (request->wish == WISH_ON)
		log_error("nothing is recorded: cannot write in %s (%m). Tell your admins.", settings->state_dir);
	return false;
}

/* A step's own flag goes before the job's, unless the job's sampler reads no stacks at all. */
static bool allows_stacks(const struct request *request)
{
	enum stacks of_job = stacks_parse(environment_get(&step.environment, STACKS_VARIABLE));

	return of_job != STACKS_OFF &&
	       (request->stacks == STACKS_UNSAID ? of_job : request->stacks) == STACKS_ALLOW;
}

static void send_byte(int fd, char byte)
{
	/* Neither blocks nor raises SIGPIPE: this process holds a reading end. */
	if (write(fd, &byte, 1) < 0 && errno != EAGAIN)
		log_for_admin("cannot reach the keeper: %m");
}

static void send_and_close(int fifo, char request)
{
	if (fifo >= 0) {
		send_byte(fifo, request);
		close(fifo);
	}
}

/* A step that asks for monitoring does not wait for the site's record_after=. */
static void start_early(void)
{
	static struct environment started;

	environment_add(&started, STARTED_VARIABLE, "1");
	if (record_add_environment(step.record, &started) &&
	    record_read_environment(step.record, &step.environment)) {
		send_and_close(record_open_lock(step.record), REQUEST_START);
		send_and_close(record_open_courier(step.record), REQUEST_START);
	}
}

/* Any step replaces a courier that has died. One that could not leave the job is left to the epilog. */
static void start_courier(spank_t spank, const struct settings *settings)
{
	static struct environment environment;

	courier_prepare_spool(&step.user);
	if (step.id != SLURM_EXTERN_CONT && stepd_is_in_jobs_namespace(spank))
		return;
	environment = step.environment;
	job_describe_step(spank, &environment);
	courier_start(step.record, settings, &step.user, &environment);
}

void step_prepare(spank_t spank, const struct settings *settings)
{
	const struct request *request = options_on_node(spank, settings);

	if (spank_get_item(spank, S_JOB_STEPID, &step.id) != ESPANK_SUCCESS)
		return;
	step.record = record_open(spank, settings);
	if (step.record < 0 && request->wish != WISH_OFF && create_record(spank, settings, request))
		step.record = record_open(spank, settings);
	step.has_record = step.record >= 0 && child_open_proc();
	if (!step.has_record || request->wish == WISH_OFF)
		return;
	/* Whatever was opened before a failure closes on exec and with slurmstepd. */
	step.monitored = job_user(spank, &step.user) && record_keep_user(step.record, &step.user) &&
			 record_read_environment(step.record, &step.environment) &&
			 (step.notices = record_open_notices(step.record)) >= 0 &&
			 pipe2(step.stop_pipe, O_CLOEXEC | O_NONBLOCK) == 0 &&
			 spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &step.tasks_left) == ESPANK_SUCCESS;
	/* Before the extern step becomes the heir of its orphans */
	if (step.monitored)
		start_courier(spank, settings);
	step.monitored = step.monitored && (step.id != SLURM_EXTERN_CONT || adoption_become_parent());
	if (!step.monitored)
		log_for_admin("cannot use the job's record in %s: %m", settings->state_dir);
	if (!step.monitored || step.id == SLURM_EXTERN_CONT)
		return;
	flock(step.record, LOCK_SH | LOCK_NB); /* Tells the batch step that this one still runs. */
	if (request->wish == WISH_ON && job_is_too_young(&step.environment))
		start_early();
	if (allows_stacks(request))
		job_allow_stacks(spank, settings);
}

/* Slurm sets the job's limit anew as each step starts, so each step adds the room again. */
static void make_room_in_memory(void)
{
	static struct environment noted;
	long long limit = cgroups_v2_memory_limit();

	if (!limit || !record_read_environment(step.record, &step.environment))
		return;
	const char *first = environment_get(&step.environment, RAM_LIMIT_VARIABLE);
	if (!first) {
		environment_add_number(&noted, RAM_LIMIT_VARIABLE, limit);
		environment_add_number(&step.environment, RAM_LIMIT_VARIABLE, limit);
		record_add_environment(step.record, &noted);
	}
	if (!cgroups_v2_add_room_to(first ? atoll(first) : limit))
		log_for_admin("the sampler's memory counts against the job's: %m");
}

static bool place_keeper(pid_t pid, void *adopter)
{
	if (adopter && !adoption_add(pid, adopter))
		return false;
	if (!cgroups_leave_v1_memory(pid))
		log_for_admin("the sampler's memory counts against the job's: %m");
	return true;
}

/* With `adopter`, the keeper lives as long as the job; without, as long as this step. */
static bool start_keeper(spank_t spank, const struct settings *settings, int lock,
			 struct stepd *adopter, struct child *keeper)
{
	static struct environment environment;
	char *argv[] = {(char *)settings->keeper, (char *)settings->python,
			adopter ? KEEPER_ADOPTED_FLAG : NULL, NULL};
	char failure[NOTICE_SIZE];

	environment = step.environment;
	environment_add(&environment, "PYMON_LAUNCH", adopter ? "extern" : "step");
	environment_add(&environment, "PYMON_STEP_GPUS",
			job_variable(spank, step.id == SLURM_BATCH_SCRIPT ? "SLURM_JOB_GPUS" : "SLURM_STEP_GPUS"));
	environment_add(&environment, "PYMON_STEP_CUDA_DEVICES", job_variable(spank, "CUDA_VISIBLE_DEVICES"));
	snprintf(failure, sizeof failure,
		 "%cnothing is recorded: cannot run %.300s as the job's user. Admins: reinstall pymon, "
		 "or set keeper= in plugstack.conf.\n", NOTICE_TROUBLE, settings->keeper);
	const struct launch launch = {
		.user = &step.user,
		.argv = argv,
		.environment = &environment,
		.fds = {
			[KEEPER_STOP_FD] = adopter ? -1 : step.stop_pipe[0],
			[KEEPER_LOCK_FD] = lock,
			[KEEPER_NOTICES_FD] = step.notices,
		},
		.failure_line = failure,
		.before_start = place_keeper,
		.context = adopter,
	};
	return lock >= 0 && child_start(&launch, keeper);
}

/* The lock is taken here, not in the keeper, so that no step's keeper can overtake it. */
static void start_adopted_keeper(spank_t spank, const struct settings *settings)
{
	int lock = record_open_lock(step.record);
	struct stepd adopter;
	struct child keeper;

	if (lock < 0)
		return;
	if (flock(lock, LOCK_EX | LOCK_NB) == 0 && adoption_connect(spank, &adopter)) {
		if (!start_keeper(spank, settings, lock, &adopter, &keeper))
			log_for_admin("the extern step did not adopt the keeper; steps will sample instead");
		close(adopter.socket);
	}
	close(lock);
}

static void start_own_keeper(spank_t spank, const struct settings *settings)
{
	int lock = record_open_lock(step.record);

	if (!start_keeper(spank, settings, lock, NULL, &step.own_keeper))
		log_for_admin("cannot start the step's keeper: %m");
	if (lock >= 0)
		close(lock);
}

/* Reading takes a notice out of the FIFO, so each is told once. */
static void report_notices(void)
{
	static char bytes[65536];
	const char *job_id = environment_get(&step.environment, "PYMON_JOB_ID");
	ssize_t size = read(step.notices, bytes, sizeof bytes);
	struct notices notices;

	notices_parse(bytes, size > 0 ? (size_t)size : 0, &notices);
	if (notices.warning[0])
		log_for_admin("job %s: %s", job_id, notices.warning);
	if (notices.trouble[0] && environment_get(&step.environment, UNASKED_VARIABLE))
		log_for_admin("job %s: %s", job_id, notices.trouble);
	else if (notices.trouble[0])
		log_error("job %s: %s", job_id, notices.trouble);
}

/* The courier runs outside the job, where nss_slurm cannot look the user up. */
static void keep_name_and_home(spank_t spank)
{
	static struct environment found;

	/* Read again: another step may have added them since this one began. */
	if (record_read_environment(step.record, &step.environment) &&
	    environment_get(&step.environment, "PYMON_USER"))
		return;
	if (!(stepd_describe_user(spank, step.id, step.user.uid, &found) &&
	      record_add_environment(step.record, &found) &&
	      record_read_environment(step.record, &step.environment)))
		log_for_admin("Slurm did not give the name and home of the job's user");
}

void step_task_forked(spank_t spank, const struct settings *settings)
{
	if (!step.has_record || step.launched)
		return;
	step.launched = true;
	make_room_in_memory();
	if (!step.monitored)
		return;
	if (site_uses_nss_slurm())
		keep_name_and_home(spank);
	if (adoption_is_safe_from(step.id))
		start_adopted_keeper(spank, settings);
	/* The extern step never gets task_exit, so it may have no child of its own. */
	if (step.id != SLURM_EXTERN_CONT)
		start_own_keeper(spank, settings);
}

/* A child that is still alive when its step ends drains the node. */
static void stop_own_keeper(void)
{
	if (!step.own_keeper.pid)
		return;
	send_byte(step.stop_pipe[1], 0);
	if (!child_finish(&step.own_keeper, STOP_GRACE_MS))
		log_for_admin("the step's keeper did not stop, and was killed");
	step.own_keeper.pid = 0;
}

/*
 * The job ends with its batch script. If the extern step then still has a keeper to kill, Slurm
 * sleeps a second over it, and the sampler gets no time to sync. So have it leave now.
 */
static void stop_adopted_keeper(void)
{
	int lock = record_open_lock(step.record);

	if (lock < 0)
		return;
	send_byte(lock, REQUEST_QUIT);
	for (int waited_ms = 0; waited_ms < STOP_GRACE_MS && flock(lock, LOCK_EX | LOCK_NB) < 0; waited_ms += 2)
		poll(NULL, 0, 2);
	close(lock);
}

/* A batch step's slurmstepd shares the job's stderr, so this is its name with every pattern filled in. */
static void note_report_file(void)
{
	static struct environment found;
	char path[PATH_MAX] = "";

	if (readlink("/proc/self/fd/2", path, sizeof path - 1) > 0)
		environment_add(&found, REPORT_FILE_VARIABLE, path);
	if (!found.size || !record_add_environment(step.record, &found))
		log_for_admin("there will be no report, as the job's stderr is not known: %m");
}

void step_task_exited(spank_t spank)
{
	if (!step.monitored || step.tasks_left == 0 || --step.tasks_left > 0)
		return;
	/* The job may end with this step, and the extern step's sampler may then get only SIGKILL. */
	send_and_close(record_open_lock(step.record), REQUEST_ROWS);
	stop_own_keeper();
	if (step.id == SLURM_BATCH_SCRIPT && flock(step.record, LOCK_EX | LOCK_NB) == 0)
		stop_adopted_keeper();
	flock(step.record, LOCK_UN);
	report_notices();
	if (step.id == SLURM_BATCH_SCRIPT && options_want_report())
		note_report_file();
}

void step_finish(spank_t spank, const struct settings *settings)
{
	/* A step that fails while launching its tasks gets no last task_exit. */
	stop_own_keeper();
	if (step.id != SLURM_EXTERN_CONT)
		return;
	if (step.monitored)
		report_notices();
	if (site_skips_epilog())
		epilog_run(spank, settings);
}
