/* The calls that pam_slurm_adopt and nss_slurm make. slurmstepd exports them, with no public header. */
#include "adoption.h"

#include <dlfcn.h>
#include <pwd.h>
#include <slurm/slurm.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

typedef int connect_fn(const char *spool_dir, const char *node, slurm_step_id_t *, uint16_t *protocol);
typedef int add_pid_fn(int socket, uint16_t protocol, pid_t);
typedef struct passwd *getpw_fn(int socket, uint16_t protocol, int mode, uid_t, const char *name);
typedef void free_passwd_fn(struct passwd *);

#define GETPW_MATCH_ALWAYS 1

static const bool vanished_pid_crashes_slurm =
	SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(23, 2, 0) && SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(25, 11, 0);

bool adoption_is_safe_from(uint32_t step_id)
{
	return step_id == SLURM_EXTERN_CONT || !vanished_pid_crashes_slurm;
}

bool adoption_become_parent(void)
{
	return !vanished_pid_crashes_slurm || prctl(PR_SET_CHILD_SUBREAPER, 1) == 0;
}

static bool connect_to_step(spank_t spank, uint32_t step_id, struct stepd *stepd)
{
	connect_fn *connect_to = (connect_fn *)dlsym(RTLD_DEFAULT, "slurm_stepd_connect");
	slurm_step_id_t id = {.step_id = step_id, .step_het_comp = NO_VAL};

	if (!connect_to || spank_get_item(spank, S_JOB_ID, &id.job_id) != ESPANK_SUCCESS)
		return false;
	/* Given the node's name, Slurm finds its spool folder. Without, it may pick another slurmd. */
	stepd->protocol = 0;
	stepd->socket = connect_to(NULL, getenv("SLURMD_NODENAME"), &id, &stepd->protocol);
	/* After a failed handshake, 22.05 returns a descriptor that it has closed. */
	return stepd->socket >= 0 && stepd->protocol != 0;
}

/* The kernel gives pid 0 for a peer that lies outside this process's PID namespace. */
static bool shares_our_pids(const struct stepd *stepd)
{
	struct ucred peer;
	socklen_t size = sizeof peer;

	return getsockopt(stepd->socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.pid > 0;
}

bool adoption_connect(spank_t spank, struct stepd *extern_step)
{
	if (!connect_to_step(spank, SLURM_EXTERN_CONT, extern_step))
		return false;
	if (shares_our_pids(extern_step))
		return true;
	close(extern_step->socket);
	return false;
}

bool stepd_is_in_jobs_namespace(spank_t spank)
{
	struct stepd extern_step;

	if (SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(25, 11, 0) ||
	    !connect_to_step(spank, SLURM_EXTERN_CONT, &extern_step))
		return false;
	bool inside = !shares_our_pids(&extern_step);
	close(extern_step.socket);
	return inside;
}

bool adoption_add(pid_t pid, void *extern_step)
{
	add_pid_fn *add_pid = (add_pid_fn *)dlsym(RTLD_DEFAULT, "slurm_stepd_add_extern_pid");
	const struct stepd *stepd = extern_step;

	return add_pid && add_pid(stepd->socket, stepd->protocol, pid) == SLURM_SUCCESS;
}

bool stepd_describe_user(spank_t spank, uint32_t step_id, uid_t uid, struct environment *environment)
{
	getpw_fn *getpw = (getpw_fn *)dlsym(RTLD_DEFAULT, "slurm_stepd_getpw");
	free_passwd_fn *free_passwd = (free_passwd_fn *)dlsym(RTLD_DEFAULT, "slurm_xfree_struct_passwd");
	struct stepd stepd;

	if (!getpw || !free_passwd || !connect_to_step(spank, step_id, &stepd))
		return false;
	struct passwd *user = getpw(stepd.socket, stepd.protocol, GETPW_MATCH_ALWAYS, uid, NULL);
	close(stepd.socket);
	if (!user)
		return false;
	environment_add(environment, "PYMON_USER", user->pw_name);
	environment_add(environment, "HOME", user->pw_dir);
	free_passwd(user);
	return true;
}
