#pragma once

#include "job.h"

/* A process of the job's user. The start time tells it from a later one with the same pid. */
struct child {
	pid_t pid;
	unsigned long long start_time;
};

struct launch {
	const struct user *user;
	char *const *argv;
	struct environment *environment;
	/* Become descriptors 0, 1 and 2; -1 gives /dev/null. Nothing else is inherited. */
	int fds[3];
	/* Written to descriptor 2 if the program cannot be started. */
	const char *failure_line;
	/* If set, runs while the child waits. The child goes on only if it returns true. */
	bool (*before_start)(pid_t pid, void *context);
	void *context;
};

long long child_clock_ms(void);

/* Call it before the task hooks: with contain_spank they see the job's /proc, where pids differ. */
bool child_open_proc(void);

/* Reads /proc/PID/NAME as text, which is empty on failure. */
bool child_read_proc(pid_t pid, const char *name, char *text, size_t size);

/* The child leads a process group of its own and starts with every signal blocked. */
bool child_start(const struct launch *launch, struct child *child);

/* Waits up to `grace_ms` for it to leave, then kills its group. Returns whether it left by itself. */
bool child_finish(const struct child *child, int grace_ms);
