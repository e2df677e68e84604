/* The one place where root starts, and ends, a process of the job's user. */
#include "child.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define KILL_WAIT_MS 500

/* slurmstepd has threads: from here to child_start, only async-signal-safe calls. */

static bool arrange_descriptors(const int wanted[3])
{
	struct rlimit open_files;
	int spare[3];

	for (int i = 0; i < 3; i++)
		if ((spare[i] = fcntl(wanted[i] < 0 ? open("/dev/null", O_RDWR) : wanted[i], F_DUPFD, 3)) < 0)
			return false;
	for (int i = 0; i < 3; i++)
		if (dup2(spare[i], i) < 0)
			return false;
#ifdef SYS_close_range
	if (syscall(SYS_close_range, 3, ~0U, 0) == 0)
		return true;
#endif
	if (getrlimit(RLIMIT_NOFILE, &open_files) < 0)
		return false;
	for (rlim_t fd = 3; fd < open_files.rlim_cur && fd < 1 << 20; fd++)
		close((int)fd);
	return true;
}

/* With slurmstepd's protection, the kernel would kill the user's work in this child's place. */
static bool give_up_oom_protection(void)
{
	int fd = open("/proc/self/oom_score_adj", O_WRONLY);
	bool reset = fd >= 0 && write(fd, "0", 1) == 1;

	/* EACCES: it is above 0 already, in a container that may not lower it. */
	reset = reset || errno == EACCES;
	close(fd);
	return reset;
}

static bool become(const struct user *user)
{
	uid_t real, effective, saved;
	gid_t real_group, effective_group, saved_group;

	if (setgroups((size_t)user->group_count, user->groups) < 0 ||
	    setresgid(user->gid, user->gid, user->gid) < 0 ||
	    setresuid(user->uid, user->uid, user->uid) < 0 ||
	    getresuid(&real, &effective, &saved) < 0 ||
	    getresgid(&real_group, &effective_group, &saved_group) < 0)
		return false;
	return real == user->uid && effective == user->uid && saved == user->uid &&
	       real_group == user->gid && effective_group == user->gid && saved_group == user->gid &&
	       (user->uid == 0 || setuid(0) < 0);
}

static _Noreturn void run_child(const struct launch *launch, char *const envp[], int gate)
{
	const struct sigaction default_action = {.sa_handler = SIG_DFL};
	const struct rlimit no_core = {0, 0};
	char go;

	for (int number = 1; number < NSIG; number++)
		sigaction(number, &default_action, NULL);
	setsid();
	if (read(gate, &go, 1) != 1 || !arrange_descriptors(launch->fds))
		_exit(1);
	umask(077);
	if (give_up_oom_protection() && setrlimit(RLIMIT_CORE, &no_core) == 0 && chdir("/") == 0 &&
	    become(launch->user))
		execve(launch->argv[0], launch->argv, envp);
	_exit(write(STDERR_FILENO, launch->failure_line, strlen(launch->failure_line)) < 0 ? 1 : 127);
}

static int proc = -1;

bool child_open_proc(void)
{
	if (proc < 0)
		proc = open("/proc", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	return proc >= 0;
}

bool child_read_proc(pid_t pid, const char *name, char *text, size_t size)
{
	char path[64];

	snprintf(path, sizeof path, "%d/%s", (int)pid, name);
	int fd = openat(proc, path, O_RDONLY | O_CLOEXEC);
	ssize_t length = fd < 0 ? -1 : read(fd, text, size - 1);
	if (fd >= 0)
		close(fd);
	text[length > 0 ? length : 0] = '\0';
	return length > 0;
}

/* 0 if the process is gone or a zombie. */
static unsigned long long start_time_of(pid_t pid)
{
	char stat[1024], state = 'Z';
	unsigned long long start_time = 0;

	child_read_proc(pid, "stat", stat, sizeof stat);
	/* The name before the last ")" may hold anything. */
	const char *fields = strrchr(stat, ')');
	if (fields)
		sscanf(fields, ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %llu",
		       &state, &start_time);
	return state == 'Z' || state == 'X' ? 0 : start_time;
}

bool child_start(const struct launch *launch, struct child *child)
{
	char *envp[ENVIRONMENT_MOST_VARIABLES + 1];
	sigset_t all, before;
	int gate[2];

	environment_list(launch->environment, envp);
	/* A socket, because sending to it cannot raise SIGPIPE in slurmstepd. */
	if (!child_open_proc() || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, gate) < 0)
		return false;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	pid_t pid = fork();
	if (pid == 0) {
		close(gate[1]);
		run_child(launch, envp, gate[0]);
	}
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	close(gate[0]);

	struct child held = {.pid = pid, .start_time = pid > 0 ? start_time_of(pid) : 0};
	bool started = held.start_time &&
		       (!launch->before_start || launch->before_start(pid, launch->context)) &&
		       send(gate[1], "", 1, MSG_NOSIGNAL) == 1;
	close(gate[1]);
	if (started)
		*child = held;
	else if (held.start_time)
		child_finish(&held, 0);
	return started;
}

static bool is_alive(const struct child *child)
{
	return start_time_of(child->pid) == child->start_time;
}

long long child_clock_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

static bool leaves_within(const struct child *child, int ms)
{
	for (long long began = child_clock_ms(); is_alive(child);) {
		long long waited_ms = child_clock_ms() - began;
		if (waited_ms >= ms)
			return false;
		poll(NULL, 0, waited_ms < 50 ? 1 : 10);
	}
	return true;
}

/*
 * slurmstepd reaps any child, so a saved pid can go stale; and with contain_spank a pidfd would not
 * last from one hook to the next. So the pid is checked against its start time just before the kill.
 */
bool child_finish(const struct child *child, int grace_ms)
{
	if (leaves_within(child, grace_ms))
		return true;
	if (kill(-child->pid, SIGKILL) < 0 || is_alive(child))
		kill(child->pid, SIGKILL);
	leaves_within(child, KILL_WAIT_MS);
	return false;
}
