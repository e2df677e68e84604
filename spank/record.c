#include "record.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define FOLDER_FLAGS (O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)
#define FIFO_FLAGS (O_RDWR | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC)

static void close_keeping_errno(int fd)
{
	int cause = errno;

	if (fd >= 0)
		close(fd);
	errno = cause;
}

/* Anyone who could write here could forge a record, and so choose whom the courier runs as. */
static int open_state_dir(const struct settings *settings)
{
	struct stat status;
	int dir = open(settings->state_dir, FOLDER_FLAGS);

	if (dir >= 0 && (fstat(dir, &status) < 0 || status.st_uid != geteuid() ||
			 (status.st_mode & (S_IWGRP | S_IWOTH)))) {
		close(dir);
		errno = EPERM;
		return -1;
	}
	return dir;
}

/* Several slurmds may share a host. The node's name is slurmd's own, never the job's variable. */
static void record_name(spank_t spank, char name[NAME_MAX])
{
	const char *node = getenv("SLURMD_NODENAME");
	uint32_t job_id = 0;

	spank_get_item(spank, S_JOB_ID, &job_id);
	snprintf(name, NAME_MAX, "%.200s.%" PRIu32, node ? node : "node", job_id);
}

static void remove_folder(int parent, const char *name)
{
	int cause = errno, fd = openat(parent, name, FOLDER_FLAGS);
	DIR *folder = fd < 0 ? NULL : fdopendir(fd);

	if (folder) {
		for (struct dirent *entry; (entry = readdir(folder));)
			unlinkat(fd, entry->d_name, 0);
		closedir(folder);
		unlinkat(parent, name, AT_REMOVEDIR);
	} else if (fd >= 0) {
		close(fd);
	}
	errno = cause;
}

static bool append(int folder, const char *name, const void *data, size_t size)
{
	int fd = openat(folder, name, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_CLOEXEC, 0600);
	bool whole = fd >= 0 && write(fd, data, size) == (ssize_t)size;

	close_keeping_errno(fd);
	return whole;
}

bool record_create(spank_t spank, const struct settings *settings, const struct environment *environment)
{
	char name[NAME_MAX], draft_name[32];
	bool created = false;
	int dir, draft;

	if (mkdir(settings->state_dir, 0700) < 0 && errno != EEXIST)
		return false;
	if ((dir = open_state_dir(settings)) < 0)
		return false;
	record_name(spank, name);
	snprintf(draft_name, sizeof draft_name, ".draft.%d", (int)getpid());
	remove_folder(dir, draft_name);
	if (mkdirat(dir, draft_name, 0700) == 0 && (draft = openat(dir, draft_name, FOLDER_FLAGS)) >= 0) {
		created = append(draft, "environment", environment->text, environment->size) &&
			  mkfifoat(draft, "lock", 0600) == 0 && mkfifoat(draft, "notices", 0600) == 0 &&
			  (renameat(dir, draft_name, dir, name) == 0 || errno == ENOTEMPTY || errno == EEXIST);
		close_keeping_errno(draft);
	}
	remove_folder(dir, draft_name);
	close_keeping_errno(dir);
	return created;
}

int record_open(spank_t spank, const struct settings *settings)
{
	char name[NAME_MAX];
	int record, dir = open_state_dir(settings);

	if (dir < 0)
		return -1;
	record_name(spank, name);
	record = openat(dir, name, FOLDER_FLAGS);
	close_keeping_errno(dir);
	return record;
}

void record_remove(spank_t spank, const struct settings *settings)
{
	char name[NAME_MAX];
	int dir = open_state_dir(settings);

	if (dir < 0)
		return;
	record_name(spank, name);
	remove_folder(dir, name);
	close(dir);
}

int record_open_environment(int record)
{
	return openat(record, "environment", O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
}

bool record_read_environment(int record, struct environment *environment)
{
	int fd = record_open_environment(record);
	ssize_t size = fd < 0 ? -1 : read(fd, environment->text, sizeof environment->text);

	close_keeping_errno(fd);
	if (size <= 0 || environment->text[size - 1] != '\0')
		return false;
	environment->size = (size_t)size;
	return true;
}

bool record_add_environment(int record, const struct environment *more)
{
	return append(record, "environment", more->text, more->size);
}

bool record_keep_user(int record, const struct user *user)
{
	char draft[32];

	if (faccessat(record, "user", F_OK, 0) == 0)
		return true;
	snprintf(draft, sizeof draft, "user.%d", (int)getpid());
	return append(record, draft, &user->uid, sizeof user->uid) &&
	       append(record, draft, &user->gid, sizeof user->gid) &&
	       append(record, draft, user->groups, (size_t)user->group_count * sizeof(gid_t)) &&
	       renameat(record, draft, record, "user") == 0;
}

bool record_read_user(int record, struct user *user)
{
	int fd = openat(record, "user", O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
	ssize_t size = -1;

	user->groups = calloc(NGROUPS_MAX, sizeof(gid_t));
	if (fd >= 0 && user->groups && read(fd, &user->uid, sizeof user->uid) == sizeof user->uid &&
	    read(fd, &user->gid, sizeof user->gid) == sizeof user->gid)
		size = read(fd, user->groups, NGROUPS_MAX * sizeof(gid_t));
	close_keeping_errno(fd);
	user->group_count = size > 0 ? (int)((size_t)size / sizeof(gid_t)) : 0;
	return size >= 0;
}

int record_open_lock(int record)
{
	return openat(record, "lock", FIFO_FLAGS);
}

int record_open_courier(int record)
{
	mkfifoat(record, "courier", 0600);
	return openat(record, "courier", FIFO_FLAGS);
}

int record_open_notices(int record)
{
	return openat(record, "notices", FIFO_FLAGS);
}
