/*
 * Feeds one input to each of the plugin's parsers, and aborts if a result breaks a promise.
 * libFuzzer drives it under `make fuzz`. Otherwise `main` does, with inputs from stdin.
 */
#include <assert.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "environment.h"
#include "interval.h"
#include "notices.h"
#include "options.h"
#include "settings.h"

#define MOST_WORDS 16
#define OPTIONS 5

/* Slurm's side of the options. */
static struct spank_option *registered[OPTIONS];
static size_t registered_count;
static spank_context_t context;
static const char *option_text;

spank_context_t spank_context(void) { return context; }
void slurm_error(const char *format, ...) {}

spank_err_t spank_option_register(spank_t spank, struct spank_option *option)
{
	registered[registered_count++ % OPTIONS] = option;
	return ESPANK_SUCCESS;
}

spank_err_t spank_option_getopt(spank_t spank, struct spank_option *option, char **text)
{
	*text = (char *)option_text;
	return ESPANK_SUCCESS;
}

spank_err_t spank_getenv(spank_t spank, const char *name, char *value, int size)
{
	return snprintf(value, (size_t)size, "%s", option_text) < size ? ESPANK_SUCCESS : ESPANK_NOSPACE;
}

static void check_interval(const char *text)
{
	char shown[INTERVAL_TEXT_SIZE];
	int64_t ms = interval_parse(text);

	assert(ms >= 0);
	if (ms > 0 && ms <= INTERVAL_LONGEST_MS)
		assert(interval_parse(interval_format(ms, shown)) == ms);
}

static void check_options(const struct settings *settings, const char *text)
{
	const spank_context_t contexts[] = {S_CTX_LOCAL, S_CTX_REMOTE, S_CTX_JOB_SCRIPT};

	option_text = text;
	for (size_t i = 0; i < 3; i++) {
		context = contexts[i];
		options_register(NULL, settings);
		struct request *request = (struct request *)options_on_node(NULL, settings);
		memset(request, 0, sizeof *request);
		options_on_node(NULL, settings);
		assert(request->interval_ms == settings_clamp_interval(settings, request->interval_ms));
		assert(strnlen(request->dir, sizeof request->dir) < sizeof request->dir);
		assert((request->stacks == STACKS_UNSAID) || strcmp(stacks_name(request->stacks), text) == 0);
		assert(!request->idle[0] || idle_rule_is_valid(request->idle));
		for (size_t option = 0; option < OPTIONS; option++)
			assert(registered[option]->cb(0, text, 0) == 0 || context == S_CTX_LOCAL);
	}
}

static void check_line(char *line)
{
	static struct environment environment;
	char *words[MOST_WORDS], *envp[ENVIRONMENT_MOST_VARIABLES + 1];
	int count = 0;

	for (char *word; count < MOST_WORDS && (word = strsep(&line, " "));)
		words[count++] = word;
	struct settings settings = settings_parse(count, words, NULL);
	assert(INTERVAL_SHORTEST_MS <= settings.min_interval_ms);
	assert(settings.min_interval_ms <= settings.interval_ms);
	assert(settings.interval_ms <= settings.max_interval_ms);
	assert(stacks_name(settings.stacks));
	assert(settings.python[0] == '/' && settings.keeper[0] == '/' && settings.state_dir[0] == '/');

	environment.size = 0;
	for (int i = 0; i < count; i++) {
		check_interval(words[i]);
		check_options(&settings, words[i]);
		environment_add(&environment, "PYMON_DIR", words[i]);
	}
	/* No value can become a variable of its own. */
	environment_list(&environment, envp);
	for (char **entry = envp; *entry; entry++)
		assert(strncmp(*entry, "PYMON_DIR=", 10) == 0);
	assert(!environment_get(&environment, "LD_PRELOAD"));
}

static void check_printable(const char *text)
{
	for (; *text; text++)
		assert(*text >= ' ' && *text <= '~');
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = strndup((const char *)data, size);
	struct notices notices;

	notices_parse((const char *)data, size, &notices);
	check_printable(notices.trouble);
	check_printable(notices.warning);
	check_interval(text);
	check_line(text);
	free(text);
	return 0;
}

#ifndef WITH_LIBFUZZER
/* Each input follows its size. It gets a block of exactly that size, so that ASan sees overreads. */
int main(void)
{
	unsigned long count = 0;

	for (uint32_t size; fread(&size, sizeof size, 1, stdin) == 1; count++) {
		uint8_t *data = malloc(size);
		if (fread(data, 1, size, stdin) != size)
			abort();
		LLVMFuzzerTestOneInput(data, size);
		free(data);
	}
	printf("%lu\n", count);
	return 0;
}
#endif
