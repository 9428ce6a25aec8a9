/* disk.h - the thread that saves and loads cache files, so that the engine never waits for the disk. */
#pragma once

#include "kimid/session/file.h"

typedef struct disk disk;

typedef struct disk_settings {
    const char *cache_dir;
    size_t size_cap, daily_cap;
    void (*wake)(void *context); /* called on the disk's thread when a job is done */
    void *context;
} disk_settings;

typedef struct disk_job {
    bool save; /* else load */
    file_content content;
    item *item; /* the caller's; the thread does not look at it */
    int result;
    folder_ledger ledger; /* after the job */
    struct disk_job *prev, *next;
} disk_job;

/* `found` is as for file_store_open. */
int disk_open(const model *m, const disk_settings *settings, kd_buffer *found, folder_ledger *ledger, disk **out,
              kd_error *err);
/* Every job must have been collected. */
void disk_close(disk *d);

/* Jobs run in order. Each is borrowed, with its buffer, until it is collected. */
void disk_submit(disk *d, disk_job *job);
/* The list of finished jobs. With `wait`, it has at least one. */
disk_job *disk_collect(disk *d, bool wait);
