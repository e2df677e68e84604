/* Intervals and idle limits as people write them. pymon/interval.py accepts exactly the same text. */
#include "interval.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static const struct {
	const char *suffix;
	int64_t ms;
} units[] = {{"h", 3600000}, {"m", 60000}, {"s", 1000}, {"ms", 1}, {"", 1000}};

/* Returns how many digits it took, or 0 if there are none or more than `most`. */
static size_t take_digits(const char **text, size_t most, int64_t *value)
{
	size_t count = strspn(*text, "0123456789");

	if (count > most)
		return 0;
	for (size_t i = 0; i < count; i++)
		*value = *value * 10 + ((*text)[i] - '0');
	*text += count;
	return count;
}

/* Not strtod: it follows the locale, and takes signs, exponents and "inf". */
int64_t interval_parse(const char *text)
{
	int64_t whole = 0, millionths = 0;

	if (!take_digits(&text, 9, &whole))
		return 0;
	if (*text == '.') {
		text++;
		size_t places = take_digits(&text, 6, &millionths);
		if (!places)
			return 0;
		for (; places < 6; places++)
			millionths *= 10;
	}
	for (size_t i = 0; i < sizeof units / sizeof *units; i++)
		if (strcmp(text, units[i].suffix) == 0)
			return whole * units[i].ms + millionths * units[i].ms / 1000000;
	return 0;
}

const char *interval_format(int64_t ms, char text[INTERVAL_TEXT_SIZE])
{
	size_t i = 0;

	while (ms % units[i].ms)
		i++;
	snprintf(text, INTERVAL_TEXT_SIZE, "%" PRId64 "%s", ms / units[i].ms, units[i].suffix);
	return text;
}

/* The unit is required: Slurm's users would take a bare 120 for minutes. */
bool idle_rule_is_valid(const char *text)
{
	char time[INTERVAL_TEXT_SIZE];
	size_t length = strcspn(text, ",");

	if (strcmp(text, "off") == 0)
		return true;
	if (!length || length >= sizeof time || (text[length] && strcmp(text + length, ",cancel") != 0))
		return false;
	snprintf(time, sizeof time, "%.*s", (int)length, text);
	return strchr("smh", time[length - 1]) && interval_parse(time) >= IDLE_SHORTEST_MS;
}
