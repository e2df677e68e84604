/* The calls that pam_slurm_adopt makes. slurmstepd exports them, but no public header has them. */
#include "adoption.h"

#include <dlfcn.h>
#include <slurm/slurm.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

typedef int connect_fn(const char *spool_dir, const char *node, slurm_step_id_t *, uint16_t *protocol);
typedef int add_pid_fn(int socket, uint16_t protocol, pid_t);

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

bool adoption_connect(spank_t spank, struct extern_step *step)
{
	connect_fn *connect_to = (connect_fn *)dlsym(RTLD_DEFAULT, "slurm_stepd_connect");
	slurm_step_id_t id = {.step_id = SLURM_EXTERN_CONT, .step_het_comp = NO_VAL};

	if (!connect_to || spank_get_item(spank, S_JOB_ID, &id.job_id) != ESPANK_SUCCESS)
		return false;
	/* Given the node's name, Slurm finds its spool folder. Without, it may pick another slurmd. */
	step->protocol = 0;
	step->socket = connect_to(NULL, getenv("SLURMD_NODENAME"), &id, &step->protocol);
	/* After a failed handshake, 22.05 returns a descriptor that it has closed. */
	return step->socket >= 0 && step->protocol != 0;
}

bool adoption_add(pid_t pid, void *extern_step)
{
	add_pid_fn *add_pid = (add_pid_fn *)dlsym(RTLD_DEFAULT, "slurm_stepd_add_extern_pid");
	const struct extern_step *step = extern_step;

	return add_pid && add_pid(step->socket, step->protocol, pid) == SLURM_SUCCESS;
}

bool adoption_site_skips_epilog(void)
{
#ifdef PROLOG_FLAG_RUN_IN_JOB
	const slurm_conf_t *conf = dlsym(RTLD_DEFAULT, "slurm_conf");

	return conf && (conf->prolog_flags & PROLOG_FLAG_RUN_IN_JOB);
#else
	return false;
#endif
}
