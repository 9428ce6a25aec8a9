#include "weights-cache/parallel.h"

#include <pthread.h>
#include <stdatomic.h>

#include "base/numbers.h"

enum { MAX_THREADS = 256 };

typedef struct crew {
    wc_task_fn run;
    void *job;
    size_t tasks;
    atomic_size_t next;
    pthread_mutex_t lock;
    size_t failed_task;
    kd_error failure;
} crew;

static void *work(void *argument) {
    crew *c = argument;
    for (size_t task; (task = c->next++) < c->tasks;) {
        kd_error err;
        if (c->run(c->job, task, &err) >= 0)
            continue;
        c->next = c->tasks;
        pthread_mutex_lock(&c->lock);
        if (task < c->failed_task) {
            c->failed_task = task;
            c->failure = err;
        }
        pthread_mutex_unlock(&c->lock);
    }
    return NULL;
}

int wc_parallel(size_t threads, size_t tasks, wc_task_fn run, void *job, kd_error *err) {
    crew c = {.run = run, .job = job, .tasks = tasks, .lock = PTHREAD_MUTEX_INITIALIZER, .failed_task = tasks};
    pthread_t helpers[MAX_THREADS];
    size_t started = 0, wanted = kd_min(kd_min(threads, tasks), MAX_THREADS);
    while (started + 1 < wanted && pthread_create(&helpers[started], NULL, work, &c) == 0)
        started++;
    work(&c);
    while (started > 0)
        pthread_join(helpers[--started], NULL);
    return c.failed_task < tasks ? kd_fail(err, c.failure.code, "%s", c.failure.message) : 0;
}
