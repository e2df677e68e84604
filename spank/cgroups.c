#include "cgroups.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "child.h"

#define MOUNT_POINT "/sys/fs/cgroup"
#define LISTING_SIZE 8192
/* For the sampler with NVML, py-spy, and a full spool where the node's storage is RAM */
#define ROOM_BYTES (160LL << 20)

static int open_in(const char *directory, const char *name, int flags)
{
	char path[PATH_MAX + 32];

	snprintf(path, sizeof path, "%s/%s", directory, name);
	return open(path, flags | O_CLOEXEC);
}

static bool write_number(const char *directory, const char *name, long long number)
{
	int fd = open_in(directory, name, O_WRONLY);
	bool written = fd >= 0 && dprintf(fd, "%lld", number) > 0;

	if (fd >= 0)
		close(fd);
	return written;
}

/* 0 if the file is missing, or says "max". */
static long long read_number(const char *directory, const char *name)
{
	char text[32] = "";
	int fd = open_in(directory, name, O_RDONLY);
	bool found = fd >= 0 && read(fd, text, sizeof text - 1) > 0;

	if (fd >= 0)
		close(fd);
	return found ? atoll(text) : 0;
}

/* Cuts the path at the step, since the job's own name varies with Slurm's release. */
static bool find_v2_job(pid_t pid, char directory[PATH_MAX])
{
	char listing[LISTING_SIZE], *rest = listing, *line, *step;

	child_read_proc(pid, "cgroup", listing, sizeof listing);
	while ((line = strsep(&rest, "\n")))
		if (strncmp(line, "0::", 3) == 0 && (step = strstr(line, "/step_")))
			return snprintf(directory, PATH_MAX, MOUNT_POINT "%.*s", (int)(step - line - 3), line + 3) > 0;
	return false;
}

/* Leaves the job in that hierarchy, or with NULL in all of them. */
static bool leave_v1(pid_t pid, const char *only)
{
	char listing[LISTING_SIZE], *rest = listing, *line, controllers[128], root[PATH_MAX];
	bool left = child_read_proc(pid, "cgroup", listing, sizeof listing);

	while ((line = strsep(&rest, "\n"))) {
		if (sscanf(line, "%*d:%127[^:]", controllers) != 1 || !strstr(line, "/job_") ||
		    (only && strcmp(controllers, only) != 0))
			continue;
		snprintf(root, sizeof root, MOUNT_POINT "/%s", controllers);
		left &= write_number(root, "cgroup.procs", pid);
	}
	return left;
}

bool cgroups_leave_job(pid_t pid)
{
	char job[PATH_MAX];

	/* Each slurmstepd starts in "system", beside the jobs. */
	if (find_v2_job(pid, job))
		return write_number(job, "../system/cgroup.procs", pid);
	return leave_v1(pid, NULL);
}

bool cgroups_leave_v1_memory(pid_t pid)
{
	return leave_v1(pid, "memory");
}

long long cgroups_v2_memory_limit(void)
{
	char job[PATH_MAX];

	return find_v2_job(getpid(), job) ? read_number(job, "memory.max") : 0;
}

bool cgroups_v2_add_room_to(long long limit)
{
	char job[PATH_MAX];

	if (!find_v2_job(getpid(), job) || !write_number(job, "memory.max", limit + ROOM_BYTES))
		return false;
	/* Some releases also have the kernel throttle the job from its limit on. */
	return read_number(job, "memory.high") != limit || write_number(job, "memory.high", limit + ROOM_BYTES);
}
