/* supervisor.h - the main thread's work while the daemon runs: it tells systemd how things stand, feeds its watchdog,
 * and decides when to stop. Without systemd the messages go nowhere.
 *
 * Time is granted only for work done. The start's timeout is extended while the loader advances, and the watchdog is
 * fed while the engine advances or has nothing to do. */
#pragma once

#include <pthread.h>
#include <signal.h>

#include "kimid/jobs/jobs.h"
#include "kimid/server/server.h"

typedef struct supervisor_settings {
    double idle_exit; /* seconds; 0 means never */
} supervisor_settings;
extern const kd_setting SUPERVISOR_SETTINGS[];

/* Fill in the first five members, and zero the rest. */
typedef struct supervisor {
    const supervisor_settings *settings;
    loader *loader;
    server *server;
    const jobs *jobs;
    pthread_mutex_t lock; /* for the rest */
    engine *engine;       /* once ready */
    load_progress loaded;
    uint64_t progress;
    double last_busy;
} supervisor;

/* From any thread, once requests can be served. */
void supervisor_ready(supervisor *s, engine *e);
/* Returns when one of the blocked signals `stops` comes, or the daemon has been idle for long enough. */
void supervisor_run(supervisor *s, const sigset_t *stops);
void supervisor_announce_stop(void);
