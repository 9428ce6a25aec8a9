#pragma once

#include "base/error.h"

/* The calling thread's error, which kimi_last_error reads. Public functions pass it down as `err`. */
kd_error *thread_error(void);

/* For a system call that fails only when memory or descriptors run out. Its errno could pass for a protocol's code. */
#define fail_resource(err, what) kd_fail((err), -ENOMEM, what ": %m")
