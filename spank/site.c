#include "site.h"

#include <dlfcn.h>
#include <slurm/slurm.h>
#include <string.h>

static const slurm_conf_t *conf(void)
{
	static const slurm_conf_t unknown;
	const slurm_conf_t *found = dlsym(RTLD_DEFAULT, "slurm_conf");

	return found ? found : &unknown;
}

static bool mentions(const char *list, const char *word)
{
	return list && strcasestr(list, word);
}

const char *site_cluster_name(void)
{
	return conf()->cluster_name;
}

bool site_skips_epilog(void)
{
#ifdef PROLOG_FLAG_RUN_IN_JOB
	return conf()->prolog_flags & PROLOG_FLAG_RUN_IN_JOB;
#else
	return false;
#endif
}

bool site_runs_prolog_at_allocation(void)
{
	return conf()->prolog_flags & (PROLOG_FLAG_ALLOC | PROLOG_FLAG_CONTAIN);
}

bool site_schedules_gpus(void)
{
	return mentions(conf()->gres_plugins, "gpu");
}

bool site_uses_nss_slurm(void)
{
	return mentions(conf()->launch_params, "enable_nss_slurm");
}
