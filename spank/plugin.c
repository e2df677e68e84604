/*
 * Slurm's hooks, and nothing else. They all return success: on a node, a failing hook can fail the
 * job or drain the node. Only an option's callback refuses, and only at submission.
 */
#include "hooks.h"
#include "log.h"
#include "options.h"

SPANK_PLUGIN(gpu_monitor, 1)

static struct settings settings;

static void complain(const char *argument, const char *problem)
{
	log_for_admin("ignoring \"%s\" in plugstack.conf: %s", argument, problem);
}

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
	bool on_node = spank_context() == S_CTX_SLURMD || spank_context() == S_CTX_REMOTE;

	settings = settings_parse(argc, argv, on_node ? complain : NULL);
	options_register(spank, &settings);
	if (!on_node)
		client_prepare();
	return ESPANK_SUCCESS;
}

int slurm_spank_local_user_init(spank_t spank, int argc, char **argv)
{
	client_step_starts(spank);
	return ESPANK_SUCCESS;
}

int slurm_spank_job_prolog(spank_t spank, int argc, char **argv)
{
	settings = settings_parse(argc, argv, NULL);
	prolog_run(spank, &settings);
	return ESPANK_SUCCESS;
}

int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
	if (spank_context() == S_CTX_REMOTE)
		step_prepare(spank, &settings);
	return ESPANK_SUCCESS;
}

int slurm_spank_task_post_fork(spank_t spank, int argc, char **argv)
{
	step_task_forked(spank, &settings);
	return ESPANK_SUCCESS;
}

int slurm_spank_task_exit(spank_t spank, int argc, char **argv)
{
	step_task_exited(spank);
	return ESPANK_SUCCESS;
}

int slurm_spank_exit(spank_t spank, int argc, char **argv)
{
	if (spank_context() == S_CTX_REMOTE)
		step_finish(spank, &settings);
	else if (spank_context() == S_CTX_LOCAL || spank_context() == S_CTX_ALLOCATOR)
		client_finish(&settings);
	return ESPANK_SUCCESS;
}

int slurm_spank_job_epilog(spank_t spank, int argc, char **argv)
{
	settings = settings_parse(argc, argv, NULL);
	epilog_run(spank, &settings);
	return ESPANK_SUCCESS;
}
