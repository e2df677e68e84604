#pragma once

#include <stddef.h>

#define ENVIRONMENT_MOST_VARIABLES 48

/* The sampler's whole environment, as NAME=value strings laid end to end. */
struct environment {
	size_t size;
	char text[32768];
};

/* A NULL value, or one that does not fit, leaves the variable out. */
void environment_add(struct environment *environment, const char *name, const char *value);
void environment_add_number(struct environment *environment, const char *name, long long value);
const char *environment_get(const struct environment *environment, const char *name);

/* Fills `envp` for execve. */
void environment_list(struct environment *environment, char *envp[ENVIRONMENT_MOST_VARIABLES + 1]);
