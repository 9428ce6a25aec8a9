/* waiting.h - a deadline is a time of kd_now, or INFINITY for none. */
#pragma once

#include <limits.h>
#include <math.h>
#include <poll.h>

#include "base/clock.h"

/* A timeout for poll. */
static inline int milliseconds_until(double deadline) {
    return isinf(deadline) ? -1 : (int)fmin(INT_MAX, fmax(0, ceil((deadline - kd_now()) * 1000)));
}
