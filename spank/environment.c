#include "environment.h"

#include <stdio.h>
#include <string.h>

void environment_add(struct environment *environment, const char *name, const char *value)
{
	size_t room = sizeof environment->text - environment->size;

	if (!value)
		return;
	int length = snprintf(environment->text + environment->size, room, "%s=%s", name, value);
	if (length > 0 && (size_t)length < room)
		environment->size += (size_t)length + 1;
}

void environment_add_number(struct environment *environment, const char *name, long long value)
{
	char text[24];

	snprintf(text, sizeof text, "%lld", value);
	environment_add(environment, name, text);
}

const char *environment_get(const struct environment *environment, const char *name)
{
	const char *end = environment->text + environment->size;
	size_t length = strlen(name);

	for (const char *entry = environment->text; entry < end; entry += strlen(entry) + 1)
		if (strncmp(entry, name, length) == 0 && entry[length] == '=')
			return entry + length + 1;
	return NULL;
}

void environment_list(struct environment *environment, char *envp[ENVIRONMENT_MOST_VARIABLES + 1])
{
	char *entry = environment->text, *end = entry + environment->size;
	size_t count = 0;

	for (; entry < end && count < ENVIRONMENT_MOST_VARIABLES; entry += strlen(entry) + 1)
		envp[count++] = entry;
	envp[count] = NULL;
}
