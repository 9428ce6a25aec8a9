/* parallel.h - numbered tasks on threads that last for one call. */
#pragma once

#include <stddef.h>

#include "base/error.h"

typedef int (*wc_task_fn)(void *job, size_t task, kd_error *err);

/* `threads` counts the caller. After a failure no task starts, and the lowest failed task's error is returned. */
int wc_parallel(size_t threads, size_t tasks, wc_task_fn run, void *job, kd_error *err);
