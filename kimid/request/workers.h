/* workers.h - threads that run queued work, taking turns among lanes. A lane, such as a connection, has its work
 * started in order, and never holds every thread of a pool that has several. Any thread may post. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* Part of the poster's own object, so that posting cannot fail. It is the poster's again once `run` is called. */
typedef struct work {
    void (*run)(void *context);
    void *context;
    uint64_t lane;
    /* The pool's: the first work of a lane is in a list by prev and next, and holds the rest of the lane. */
    struct work *prev, *next, *rest;
} work;

typedef struct workers workers;

int workers_start(const char *name, size_t threads, workers **out, kd_error *err);
/* Runs what is queued, then frees the pool. */
void workers_stop(workers *pool);
void workers_post(workers *pool, work *w);
