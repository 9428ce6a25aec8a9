#pragma once

#include <stddef.h>

/* Step n takes a database from format n to n + 1, and `user_version` holds the format. A released step never
 * changes: append another. */
extern const char *const SCHEMA_STEPS[];
extern const size_t SCHEMA_FORMAT;
