/* daemon.h - the life of the daemon: it puts the rooms together, serves until a signal, and takes them apart. */
#pragma once

#include "kimid/supervisor.h"

typedef struct daemon_settings {
    load_settings load;
    server_settings server;
    service_settings service;
    engine_settings engine;
    jobs_settings jobs;
    store_settings store;
    supervisor_settings supervisor;
} daemon_settings;

/* Returns 0 after SIGTERM or SIGINT, or when idle. Call it before any other thread exists. */
int daemon_run(const daemon_settings *settings, kd_error *err);
