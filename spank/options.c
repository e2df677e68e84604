/* The user's flags: checked at submission, and read again on each node. */
#include "options.h"

#include <stdio.h>
#include <string.h>

#include "interval.h"
#include "log.h"

static const struct settings *site;
static struct request request;

static bool submitting(void)
{
	return spank_context() == S_CTX_LOCAL || spank_context() == S_CTX_ALLOCATOR;
}

static int refuse_interval(const char *text, int64_t ms)
{
	char example[INTERVAL_TEXT_SIZE], min[INTERVAL_TEXT_SIZE], max[INTERVAL_TEXT_SIZE];

	interval_format(site->interval_ms, example);
	if (ms == 0)
		log_error("\"%.40s\" is not an interval. Write --gpu-monitor=%s (units: ms, s, m, h), "
			  "or --gpu-monitor=off.", text, example);
	else
		log_error("%s is outside this site's limits of %s to %s. Try --gpu-monitor=%s.", text,
			  interval_format(site->min_interval_ms, min),
			  interval_format(site->max_interval_ms, max), example);
	return -1;
}

static int take_interval(int, const char *text, int);
static int take_dir(int, const char *text, int);
static int take_stacks(int, const char *text, int);
static int take_report(int, const char *text, int);
static int take_idle(int, const char *text, int);

static char interval_usage[160];
static struct spank_option interval_option = {
	.name = "gpu-monitor",
	.arginfo = "INTERVAL|off",
	.usage = interval_usage,
	.has_arg = 2,
	.cb = take_interval,
};
static struct spank_option dir_option = {
	.name = "gpu-monitor-dir",
	.arginfo = "PATH",
	.usage = "Monitor the job, and store the recording under PATH.",
	.has_arg = 1,
	.cb = take_dir,
};
static struct spank_option stacks_option = {
	.name = "gpu-monitor-stacks",
	.arginfo = "on|off|allow",
	.usage = "Monitor the job, and sample its Python stacks (on). Where the kernel forbids that, "
		 "use allow, which adds to PYTHONPATH. With off, no stacks are read.",
	.has_arg = 1,
	.cb = take_stacks,
};
static struct spank_option report_option = {
	.name = "gpu-monitor-report",
	.arginfo = "on|off",
	.usage = "Monitor the job, and end its standard error with its summary. "
		 "With off, there is no report, whatever the site's default.",
	.has_arg = 2,
	.cb = take_report,
};
static struct spank_option idle_option = {
	.name = "gpu-monitor-idle",
	.arginfo = "TIME[,cancel]|off",
	.usage = "Monitor the job, and warn when all of its GPUs have been idle or hung for TIME, "
		 "such as 15m. With cancel, then end the job.",
	.has_arg = 1,
	.cb = take_idle,
};

/* A flag without its value arrives in one of three forms, depending on its route. */
static bool is_bare(const char *text)
{
	return !text || !*text || strcmp(text, "(null)") == 0;
}

static int take_interval(int value, const char *text, int remote)
{
	bool bare = is_bare(text);
	int64_t ms = bare ? site->interval_ms : interval_parse(text);

	if (!bare && strcmp(text, "off") == 0) {
		request.wish = WISH_OFF;
		return 0;
	}
	if (submitting() && ms != settings_clamp_interval(site, ms))
		return refuse_interval(text, ms);
	/* A node cannot refuse, and may be sent a value that no submission checked. */
	request.wish = WISH_ON;
	request.interval_ms = ms ? settings_clamp_interval(site, ms) : site->interval_ms;
	return 0;
}

static int take_dir(int value, const char *text, int remote)
{
	if (text && *text && strlen(text) < sizeof request.dir) {
		strcpy(request.dir, text);
		return 0;
	}
	if (!submitting())
		return 0;
	log_error("the folder's name is empty or too long. Write --gpu-monitor-dir=/path/to/folder.");
	return -1;
}

static int take_stacks(int value, const char *text, int remote)
{
	request.stacks = stacks_parse(text);
	if (request.stacks != STACKS_UNSAID || !submitting())
		return 0;
	log_error("\"%.40s\" is not a setting for stacks. Write --gpu-monitor-stacks=on, off or allow.",
		  text ? text : "");
	return -1;
}

static int take_report(int value, const char *text, int remote)
{
	if (is_bare(text) || strcmp(text, "on") == 0) {
		request.report = WISH_ON;
	} else if (strcmp(text, "off") == 0) {
		request.report = WISH_OFF;
	} else if (submitting()) {
		log_error("\"%.40s\" is not a setting for the report. Write --gpu-monitor-report, "
			  "or --gpu-monitor-report=off.", text);
		return -1;
	}
	return 0;
}

static int take_idle(int value, const char *text, int remote)
{
	if (text && strlen(text) < sizeof request.idle && idle_rule_is_valid(text)) {
		strcpy(request.idle, text);
	} else if (submitting()) {
		log_error("\"%.40s\" is not a limit on idle time. Give at least 1m, with its unit "
			  "(s, m or h): --gpu-monitor-idle=15m to be warned, =15m,cancel to end the job "
			  "too, or =off.", text ? text : "");
		return -1;
	}
	return 0;
}

static struct spank_option *const options[] = {
	&interval_option, &dir_option, &stacks_option, &report_option, &idle_option, NULL,
};

static void write_usage(int64_t default_ms)
{
	char interval[INTERVAL_TEXT_SIZE];

	snprintf(interval_usage, sizeof interval_usage,
		 "Record the job's use of GPUs, CPUs and RAM every INTERVAL (default %s). "
		 "Then see `pymon summary JOBID`.", interval_format(default_ms, interval));
}

void options_register(spank_t spank, const struct settings *settings)
{
	site = settings;
	write_usage(site->interval_ms);
	for (size_t i = 0; options[i]; i++)
		spank_option_register(spank, options[i]);
}

struct spank_option *const *gpu_monitor_options(void)
{
	write_usage(settings_parse(0, NULL, NULL).interval_ms);
	return options;
}

/*
 * Callbacks never fire in the prolog. Nor do they in the batch step of
 * `sbatch --export=NONE` on 22.05, though the job's environment has the option.
 */
static void recover(spank_t spank, struct spank_option *option, const char *variable)
{
	char buffer[PATH_MAX], *text = buffer;
	spank_err_t found = spank_context() == S_CTX_JOB_SCRIPT ?
		spank_option_getopt(spank, option, &text) :
		spank_getenv(spank, variable, buffer, sizeof buffer);

	if (found == ESPANK_SUCCESS)
		option->cb(option->val, text, 1);
}

static bool implies_monitoring(void)
{
	return request.dir[0] || request.stacks == STACKS_ON || request.stacks == STACKS_ALLOW ||
	       request.report == WISH_ON || (request.idle[0] && strcmp(request.idle, "off") != 0);
}

const struct request *options_on_node(spank_t spank, const struct settings *settings)
{
	site = settings;
	if (request.wish == WISH_UNSAID)
		recover(spank, &interval_option, OPTION_VARIABLE "gpu_monitor");
	if (!request.dir[0])
		recover(spank, &dir_option, OPTION_VARIABLE "gpu_monitor_dir");
	if (request.stacks == STACKS_UNSAID)
		recover(spank, &stacks_option, OPTION_VARIABLE "gpu_monitor_stacks");
	if (request.report == WISH_UNSAID)
		recover(spank, &report_option, OPTION_VARIABLE "gpu_monitor_report");
	if (!request.idle[0])
		recover(spank, &idle_option, OPTION_VARIABLE "gpu_monitor_idle");
	if (request.wish == WISH_UNSAID && implies_monitoring())
		request.wish = WISH_ON;
	if (!request.interval_ms)
		request.interval_ms = site->interval_ms;
	return &request;
}

bool options_want_report(void)
{
	return request.wish != WISH_OFF &&
	       (request.report == WISH_UNSAID ? site->report : request.report == WISH_ON);
}

enum wish options_report_flag(void)
{
	return request.report;
}
