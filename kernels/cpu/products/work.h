/* work.h - what matmul and mlp share: staging their input rows, and spreading tiles over the pool. */
#pragma once

#include "kernels/cpu/backend.h"
#include "kernels/cpu/products/tile.h"

enum { KN_ROUND_BUNDLES = 256 };

/* The input rows of a tile, and their records in each form that the call needs. */
typedef struct kn_bundle {
    const uint32_t *slots; /* NULL means 0, 1, 2, ... */
    size_t first, rows;    /* of the slots */
    char *records[KN_FORM_COUNT];
} kn_bundle;

/* As many bundles as the shared scratch holds at once. A call that has more takes several rounds. */
typedef struct kn_round {
    const kn_cpu *cpu;
    const kn_tile_kernels *kernels;
    kn_rows input;
    size_t slots_per_row;
    size_t scratch_used, bundle_count;
    kn_bundle bundles[KN_ROUND_BUNDLES];
} kn_round;

static inline size_t kn_bundle_slot(const kn_bundle *bundle, size_t row) {
    return bundle->slots ? bundle->slots[bundle->first + row] : bundle->first + row;
}

/* The rows of the next bundle when `left` remain, so that all come out about equal. */
static inline size_t kn_bundle_rows(size_t left) {
    return kd_div_up(left, kd_div_up(left, KN_TILE_ROWS));
}

static inline kn_band kn_band_of(const kn_matrix *matrix, size_t index, size_t outputs) {
    return (kn_band){matrix, index * outputs, kd_min(outputs, matrix->rows - index * outputs)};
}

const kn_tile_kernels *kn_tile_kernels_of(const kn_cpu *cpu);
kn_form kn_form_for(kn_type rows, const kn_matrix *matrix);
kn_q8_span kn_q8_span_of(kn_rows rows, size_t row, size_t first_block, size_t blocks);

/* Starts an empty round. */
void kn_round_start(kn_round *round, const kn_cpu *cpu, kn_rows input, size_t slots_per_row);

/* Whether one more bundle fits, with `width` values for each row, in any forms. */
bool kn_round_has_room(const kn_round *round, size_t width);

/* Scratch for the records of `rows` rows. */
char *kn_round_take(kn_round *round, kn_form form, size_t rows, size_t width);

/* Gives the bundle room for the records that `matrix` reads, unless it has them. */
void kn_round_need(kn_round *round, kn_bundle *bundle, const kn_matrix *matrix);

/* Fills the records of every bundle from the input. */
void kn_round_stage(kn_round *round);

/* Stages one row of `from`, from `first_block` on; `records` is where that block's record goes. */
void kn_stage_row(const kn_tile_kernels *kernels, kn_form form, char *records, size_t stride, kn_rows from,
                  size_t first_block, size_t blocks);

/* Multiplies a bundle of the input by a band. */
void kn_round_multiply(const kn_round *round, const kn_bundle *bundle, kn_band weights, kn_band next, kn_sums *out);

/* Copies a band's results to their slots of `out`, whose rows are as long as the matrix is high. */
void kn_store_sums(float *out, const kn_bundle *bundle, kn_band weights, const kn_sums *sums);

/* The outputs of a tile: narrow where wide tiles would leave threads idle. */
size_t kn_tile_outputs(const kn_round *round, size_t matrix_rows);

/* `next` is the task that this thread runs afterwards, or the same one if it is the thread's last. */
typedef void (*kn_task_fn)(const void *job, size_t task, size_t next, kn_sums scratch[2]);

/* Runs tasks on the pool. Each thread claims one ahead, so that its stream of weights never runs dry. */
void kn_run_tasks(const kn_cpu *cpu, size_t count, kn_task_fn run, const void *job);
