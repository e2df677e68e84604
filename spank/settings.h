#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "stacks.h"

/* The admin's settings, from the plugstack.conf line. The strings point into that line. */
struct settings {
	const char *python;
	const char *keeper;
	const char *state_dir;
	int64_t interval_ms;
	int64_t min_interval_ms;
	int64_t max_interval_ms;
	int64_t record_after_ms;
	bool default_on;
	bool report;
	enum stacks stacks;
};

typedef void complaint_fn(const char *argument, const char *problem);

/* A bad argument keeps its default and is passed to `complain`, which may be NULL. */
struct settings settings_parse(int argc, char **argv, complaint_fn *complain);

int64_t settings_clamp_interval(const struct settings *settings, int64_t ms);

/* Exported, so that `pymon doctor` reads the line with this very parser. */
const char *gpu_monitor_check_setting(const char *argument);
const char *gpu_monitor_program(int argc, char **argv, bool keeper);
