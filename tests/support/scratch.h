/* scratch.h - a folder of the test's own, with a path short enough for a socket. */
#pragma once

#include <stddef.h>

/* Made on first use. */
const char *scratch_folder(void);
/* The path of `name` in it, valid until scratch_remove. */
const char *scratch_path(const char *name);
const char *scratch_write(const char *name, const void *bytes, size_t size);
/* For a suite's .fini. */
void scratch_remove(void);
