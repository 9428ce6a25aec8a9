/* trial.h - one timing of the daemon, as its client sees it, on random tokens. */
#pragma once

#include "clients/kimi/daemon.h"

typedef struct trial {
    bool decodes;   /* else it times a prompt */
    size_t depth;   /* positions already cached when the clock starts */
    size_t streams; /* requests at once */
    size_t tokens;  /* of each */
} trial;

typedef struct trial_result {
    double tokens_per_second; /* of all streams together */
    double seconds;           /* from the first request to the last reply */
} trial_result;

/* Has the daemon compute the trial's first `depth` positions, which are the same for every seed. */
int trial_prepare(const invocation *call, const trial *t, size_t vocabulary, kd_error *err);
/* `seed` advances, so that no two runs can share work. */
int trial_run(const invocation *call, const trial *t, size_t vocabulary, uint64_t *seed, trial_result *out,
              kd_error *err);
