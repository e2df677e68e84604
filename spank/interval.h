#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INTERVAL_SHORTEST_MS 100
#define INTERVAL_LONGEST_MS 3600000
#define IDLE_SHORTEST_MS 60000
#define INTERVAL_TEXT_SIZE 24

/* Whole milliseconds in 5s, 5, 1.5s, 500ms, 2m or 1h; 0 for any other text. */
int64_t interval_parse(const char *text);

/* Writes the shortest text that parses back to the same value, and returns it. */
const char *interval_format(int64_t ms, char text[INTERVAL_TEXT_SIZE]);

/* Whether the text is "off", or a long enough time with its unit, and then perhaps ",cancel". */
bool idle_rule_is_valid(const char *text);
