#include "courier.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cgroups.h"
#include "child.h"
#include "keeper/keeper.h"
#include "log.h"
#include "record.h"

#define DEFAULT_SPOOL "/var/spool/pymon"
#define DETACH_GRACE_MS 2000

void courier_prepare_spool(const struct user *user)
{
	struct stat status;
	char name[16];

	if (mkdir(DEFAULT_SPOOL, 0755) == 0)
		chmod(DEFAULT_SPOOL, 0755);
	int spool = open(DEFAULT_SPOOL, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (spool < 0)
		return;
	snprintf(name, sizeof name, "%u", (unsigned)user->uid);
	/* Where users can write, they make their own, and could swap one that root is making. */
	if (fstat(spool, &status) == 0 && status.st_uid == geteuid() && !(status.st_mode & (S_IWGRP | S_IWOTH))) {
		mkdirat(spool, name, 0700);
		if (fchownat(spool, name, user->uid, user->gid, AT_SYMLINK_NOFOLLOW) < 0)
			log_for_admin("cannot make %s/%s: %m", DEFAULT_SPOOL, name);
	}
	close(spool);
}

static bool leave_job(pid_t pid, void *unused)
{
	return cgroups_leave_job(pid);
}

void courier_start(int record, const struct settings *settings, const struct user *user,
		   struct environment *environment)
{
	char *argv[] = {(char *)settings->keeper, (char *)settings->python, KEEPER_COURIER_FLAG, NULL};
	const struct launch launch = {
		.user = user,
		.argv = argv,
		.environment = environment,
		.fds = {
			[COURIER_LOCK_FD] = record_open_courier(record),
			[COURIER_NOTICES_FD] = record_open_notices(record),
			[COURIER_ENVIRONMENT_FD] = record_open_environment(record),
		},
		.failure_line = "", /* The step's keeper fails in the same way, and says so. */
		.before_start = leave_job,
	};
	struct child starter;

	if (flock(launch.fds[COURIER_LOCK_FD], LOCK_EX | LOCK_NB) == 0) {
		if (!child_start(&launch, &starter))
			log_for_admin("cannot start the courier outside the job's cgroups: %m");
		else if (child_finish(&starter, DETACH_GRACE_MS))
			waitpid(starter.pid, NULL, WNOHANG);
	}
	for (int i = 0; i < 3; i++)
		if (launch.fds[i] >= 0)
			close(launch.fds[i]);
}
