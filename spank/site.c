#include "site.h"

#include <dlfcn.h>
#include <limits.h>
#include <slurm/slurm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_INCLUDE_DEPTH 4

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

/* The least that the file, or one that it includes, gives for either key; else `least`. */
static int epilog_timeout_in(const char *path, int least, int depth)
{
	const char *slash = strrchr(path, '/');
	FILE *file = slash && depth < MOST_INCLUDE_DEPTH ? fopen(path, "re") : NULL;
	char line[1024], word[1024], included[PATH_MAX];

	while (file && fgets(line, sizeof line, file)) {
		line[strcspn(line, "#")] = '\0';
		const char *key = strcasestr(line, "EpilogTimeout"); /* PrologEpilogTimeout too */
		int seconds = 0;
		if (key && sscanf(key, "%*[a-zA-Z] = %5d", &seconds) == 1 && seconds > 0 && seconds < least)
			least = seconds;
		if (strncasecmp(line, "include", 7) == 0 && sscanf(line + 7, " %1023s", word) == 1) {
			int directory_length = word[0] == '/' ? 0 : (int)(slash + 1 - path);
			snprintf(included, sizeof included, "%.*s%s", directory_length, path, word);
			least = epilog_timeout_in(included, least, depth + 1);
		}
	}
	if (file)
		fclose(file);
	return least;
}

/* On some releases, such as 24.11, the epilog's process does not have the timeout in memory. */
int site_epilog_limit_ms(void)
{
	const char *path = getenv("SLURM_CONF");

#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(25, 5, 0)
	int seconds = conf()->epilog_timeout;
#else
	int seconds = conf()->prolog_epilog_timeout;
#endif

	if (site_skips_epilog())
		seconds = conf()->unkillable_timeout;
	else if (!seconds || seconds >= NO_VAL16)
		seconds = epilog_timeout_in(path ? path : "/etc/slurm/slurm.conf", NO_VAL16, 0);
	return 1000 * (seconds ? seconds : NO_VAL16);
}

bool site_schedules_gpus(void)
{
	return mentions(conf()->gres_plugins, "gpu");
}

bool site_uses_nss_slurm(void)
{
	return mentions(conf()->launch_params, "enable_nss_slurm");
}
