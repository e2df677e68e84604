#include "notices.h"

#include <string.h>

void notices_copy_printable(char text[NOTICE_SIZE], const char *bytes, size_t size)
{
	size_t i;

	for (i = 0; i < size && i < NOTICE_SIZE - 1; i++)
		text[i] = bytes[i] >= ' ' && bytes[i] <= '~' ? bytes[i] : '?';
	text[i] = '\0';
}

void notices_parse(const char *bytes, size_t size, struct notices *notices)
{
	const char *line = bytes, *end;

	notices->trouble[0] = notices->warning[0] = '\0';
	for (; (end = memchr(line, '\n', size - (size_t)(line - bytes))); line = end + 1) {
		if (*line == NOTICE_TROUBLE)
			notices_copy_printable(notices->trouble, line + 1, (size_t)(end - line) - 1);
		else if (*line == NOTICE_WARNING)
			notices_copy_printable(notices->warning, line + 1, (size_t)(end - line) - 1);
		else if (*line == NOTICE_RECOVERED)
			notices->trouble[0] = '\0';
	}
}
