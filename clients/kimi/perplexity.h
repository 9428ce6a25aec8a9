#pragma once

#include "clients/kimi/command.h"

/* Prints how well the daemon's model predicts a text file, read in separate windows of so many tokens. */
int print_perplexity(const invocation *call, const char *path, size_t window, kd_error *err);
