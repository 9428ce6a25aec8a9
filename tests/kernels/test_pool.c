#include <unistd.h>

#include "kernels/cpu/pool.h"
#include "tests/kernels/tester.h"

enum { THREADS = 5, MOST_PIECES = 40 };

typedef struct tally {
    int runs[MOST_PIECES], by_thread[THREADS];
    bool slow;
} tally;

static void count_run(void *job, size_t piece, size_t thread) {
    tally *t = job;
    t->runs[piece]++;
    t->by_thread[thread]++;
    if (t->slow)
        usleep(300); /* long enough for the others to fall asleep */
}

Test(pool, runs_every_piece_once, .timeout = 120) {
    kn_pool *pool;
    cr_assert_eq(kn_pool_new(THREADS, &pool, NULL), 0);
    size_t wrong = 0, helped = 0;
    for (size_t round = 0; round < 3000; round++) {
        tally t = {.slow = round % 97 == 0};
        size_t pieces = round % MOST_PIECES;
        kn_pool_run(pool, pieces, count_run, &t);
        for (size_t i = 0; i < MOST_PIECES; i++)
            wrong += t.runs[i] != (i < pieces);
        helped += pieces - (size_t)t.by_thread[0];
    }
    cr_expect_eq(wrong, 0);
    cr_expect_gt(helped, 0);
    kn_pool_free(pool);
}
