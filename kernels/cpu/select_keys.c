/* select_keys.c - K3.1's indexer: score every earlier position for a row, and keep the best. */
#include <assert.h>
#include <math.h>
#include <stdalign.h>
#include <string.h>

#include "kernels/cpu/operations.h"
#include "kernels/cpu/pages.h"
#include "kernels/cpu/softmax.h"

enum { PIECE_POSITIONS = 1024, WAVE_ROWS = 64 };

typedef struct scored_row {
    const kn_span *span;
    size_t row, seen;
    float *scores; /* [seen] */
} scored_row;

typedef struct select_job {
    const kn_cpu *cpu;
    const kn_select *op;
    scored_row rows[WAVE_ROWS];
    size_t row_count, most_seen;
} select_job;

/* The constant factor of the score is left out: it cannot change a choice. */
static void score(void *argument, size_t piece, size_t thread) {
    const select_job *job = argument;
    const kn_select *op = job->op;
    const scored_row *row = &job->rows[piece % job->row_count];
    size_t start = piece / job->row_count * PIECE_POSITIONS, end = kd_min(start + PIECE_POSITIONS, row->seen);
    if (start >= end)
        return;
    size_t width = op->keys.width, columns = kd_round_up(op->heads, job->cpu->attention->lanes);
    float *queries = kn_thread_scratch(job->cpu, thread), *keys = queries + width * columns;
    alignas(64) float dots[KN_KEY_BLOCK * KN_MAX_COLUMNS], weights[KN_MAX_COLUMNS] = {0};
    kn_rows_to_columns(queries, columns, op->queries + row->row * op->heads * width, width, op->heads, width, 1);
    memcpy(weights, op->weights + row->row * op->heads, op->heads * sizeof(float));
    for (size_t first = start; first < end; first += KN_KEY_BLOCK) {
        size_t count = kd_min(KN_KEY_BLOCK, end - first);
        job->cpu->attention->gemm(
            &(kn_gemm){.c = dots,
                       .a = kn_cached_rows(job->cpu, op->keys, row->span, NULL, first, count, keys),
                       .b = queries,
                       .rows = count,
                       .columns = columns,
                       .depth = width,
                       .a_row_step = width,
                       .a_depth_step = 1,
                       .stride = columns});
        job->cpu->attention->weigh_heads(row->scores + first, dots, weights, count, columns);
    }
}

/* An integer in the same order as the score, with both zeros equal. */
static uint32_t rank_of(float score) {
    uint32_t bits;
    score += 0.0f;
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

/* Finds the rank of the last position kept, a byte at a time, and how many of that rank are kept. */
static uint32_t lowest_kept(const scored_row *row, size_t keep, size_t *ties) {
    uint32_t found = 0, known = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        size_t counts[256] = {0};
        for (size_t i = 0; i < row->seen; i++) {
            uint32_t rank = rank_of(row->scores[i]);
            if ((rank & known) == found)
                counts[rank >> shift & 255]++;
        }
        uint32_t byte = 255;
        for (; counts[byte] < keep; byte--)
            keep -= counts[byte];
        found |= byte << shift;
        known |= 255U << shift;
    }
    *ties = keep;
    return found;
}

static void choose(void *argument, size_t piece, size_t thread) {
    (void)thread;
    const select_job *job = argument;
    const scored_row *row = &job->rows[piece];
    size_t ties;
    uint32_t lowest = lowest_kept(row, job->op->keep, &ties), *kept = job->op->kept + row->row * job->op->keep;
    for (size_t i = 0; i < row->seen; i++) {
        uint32_t rank = rank_of(row->scores[i]);
        if (rank > lowest || (rank == lowest && ties > 0)) {
            ties -= rank == lowest;
            *kept++ = (uint32_t)i;
        }
    }
}

void kn_cpu_select_keys(kn_backend *backend, const kn_select *select) {
    const kn_cpu *cpu = kn_cpu_of(backend);
    const size_t room = KN_SHARED_SCRATCH_BYTES / sizeof(float);
    for (size_t row = 0; row < select->batch.rows;) {
        select_job job = {.cpu = cpu, .op = select};
        for (size_t used = 0; row < select->batch.rows && job.row_count < WAVE_ROWS && used < room / 2; row++) {
            const kn_span *span = kn_span_of_row(select->batch, row);
            size_t seen = kn_position_of_row(span, row) + 1;
            if (seen <= select->keep)
                continue;
            assert(used + seen <= room);
            job.rows[job.row_count++] = (scored_row){span, row, seen, (float *)cpu->shared_scratch + used};
            job.most_seen = kd_max(job.most_seen, seen);
            used += seen;
        }
        kn_pool_run(cpu->pool, job.row_count * kd_div_up(job.most_seen, PIECE_POSITIONS), score, &job);
        kn_pool_run(cpu->pool, job.row_count, choose, &job);
    }
}
