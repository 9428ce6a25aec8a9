#include "kernels/cpu/products/work.h"

#include <assert.h>
#include <stdatomic.h>

enum {
    STAGE_PIECE_RECORDS = 1024, /* about 10 microseconds of work */
    TASKS_PER_THREAD = 8,       /* with fewer, the last ones keep the other threads waiting */
    CACHE_LINE = 64,
};

const kn_tile_kernels *kn_tile_kernels_of(const kn_cpu *cpu) {
    (void)cpu;
    return &kn_tile_kernels_scalar;
}

kn_form kn_form_for(kn_type rows, const kn_matrix *matrix) {
    assert(rows == KN_Q8 || (rows == KN_F32 && matrix->type != KN_Q8 && matrix->type != KN_Q4));
    if (rows == KN_F32 || matrix->type == KN_F32 || matrix->type == KN_BF16)
        return KN_FORM_FLOATS;
    return matrix->type == KN_Q8 ? KN_FORM_BYTES : KN_FORM_NIBBLES;
}

kn_q8_span kn_q8_span_of(kn_rows rows, size_t row, size_t first_block, size_t blocks) {
    int8_t *codes = kn_rows_part(rows, row, 1).data;
    return (kn_q8_span){codes + first_block * KN_BLOCK, (float *)(codes + rows.width) + first_block, blocks};
}

void kn_round_start(kn_round *round, const kn_cpu *cpu, kn_rows input, size_t slots_per_row) {
    assert(input.width <= KN_MAX_WIDTH);
    round->cpu = cpu;
    round->kernels = kn_tile_kernels_of(cpu);
    round->input = input;
    round->slots_per_row = slots_per_row;
    round->scratch_used = round->bundle_count = 0;
}

bool kn_round_has_room(const kn_round *round, size_t width) {
    size_t most = 0;
    for (kn_form form = 0; form < KN_FORM_COUNT; form++)
        most += kd_div_up(width, KN_BLOCK) * KN_TILE_ROWS * round->kernels->record_bytes[form];
    return round->bundle_count < KN_ROUND_BUNDLES && round->scratch_used + most <= KN_SHARED_SCRATCH_BYTES;
}

char *kn_round_take(kn_round *round, kn_form form, size_t rows, size_t width) {
    char *records = (char *)round->cpu->shared_scratch + round->scratch_used;
    size_t bytes = kd_div_up(width, KN_BLOCK) * rows * round->kernels->record_bytes[form];
    round->scratch_used += kd_round_up(bytes, CACHE_LINE);
    assert(round->scratch_used <= KN_SHARED_SCRATCH_BYTES);
    return records;
}

void kn_round_need(kn_round *round, kn_bundle *bundle, const kn_matrix *matrix) {
    assert(matrix->cols == round->input.width);
    kn_form form = kn_form_for(round->input.type, matrix);
    if (!bundle->records[form])
        bundle->records[form] = kn_round_take(round, form, bundle->rows, matrix->cols);
}

static void stage_floats(float *record, kn_rows from, size_t block) {
    const float *x = (const float *)from.data + block * KN_BLOCK;
    size_t left = from.width - block * KN_BLOCK;
    if (left >= KN_BLOCK) {
        memcpy(record, x, KN_BLOCK * sizeof *x);
        return;
    }
    memset(record, 0, KN_BLOCK * sizeof *x);
    memcpy(record, x, left * sizeof *x);
}

static void stage_dequantized(float *restrict record, const int8_t *restrict codes, float scale) {
    for (size_t i = 0; i < KN_BLOCK; i++)
        record[i] = (float)codes[i] * scale;
}

void kn_stage_row(const kn_tile_kernels *kernels, kn_form form, char *records, size_t stride, kn_rows from,
                  size_t first_block, size_t blocks) {
    if (from.type == KN_F32) {
        for (size_t i = 0; i < blocks; i++)
            stage_floats((float *)(records + i * stride), from, first_block + i);
        return;
    }
    kn_q8_span span = kn_q8_span_of(from, 0, first_block, blocks);
    if (form != KN_FORM_FLOATS) {
        kernels->stage(form, records, stride, span);
        return;
    }
    for (size_t i = 0; i < blocks; i++)
        stage_dequantized((float *)(records + i * stride), span.codes + i * KN_BLOCK, span.scales[i]);
}

/* A piece stages a range of blocks of a range of bundles. */
typedef struct staging {
    const kn_round *round;
    size_t blocks, piece_blocks, piece_bundles;
} staging;

static void stage_bundle(const kn_round *round, const kn_bundle *bundle, size_t first_block, size_t blocks) {
    for (kn_form form = 0; form < KN_FORM_COUNT; form++) {
        size_t size = round->kernels->record_bytes[form], stride = bundle->rows * size;
        for (size_t row = 0; bundle->records[form] && row < bundle->rows; row++) {
            kn_rows from = kn_rows_part(round->input, kn_bundle_slot(bundle, row) / round->slots_per_row, 1);
            char *records = bundle->records[form] + first_block * stride + row * size;
            kn_stage_row(round->kernels, form, records, stride, from, first_block, blocks);
        }
    }
}

static void stage_piece(void *job, size_t piece, size_t thread) {
    (void)thread;
    const staging *s = job;
    size_t across = kd_div_up(s->blocks, s->piece_blocks);
    size_t block = piece % across * s->piece_blocks, first = piece / across * s->piece_bundles;
    for (size_t i = first; i < kd_min(first + s->piece_bundles, s->round->bundle_count); i++)
        stage_bundle(s->round, &s->round->bundles[i], block, kd_min(s->piece_blocks, s->blocks - block));
}

void kn_round_stage(kn_round *round) {
    size_t most_rows = 1, blocks = kd_div_up(round->input.width, KN_BLOCK);
    for (size_t i = 0; i < round->bundle_count; i++)
        most_rows = kd_max(most_rows, round->bundles[i].rows);
    size_t piece_blocks = STAGE_PIECE_RECORDS / most_rows;
    staging job = {round, blocks, piece_blocks, kd_max(1, piece_blocks / blocks)};
    size_t pieces = kd_div_up(blocks, piece_blocks) * kd_div_up(round->bundle_count, job.piece_bundles);
    kn_pool_run(round->cpu->pool, pieces, stage_piece, &job);
}

void kn_round_multiply(const kn_round *round, const kn_bundle *bundle, kn_band weights, kn_band next, kn_sums *out) {
    kn_form form = kn_form_for(round->input.type, weights.matrix);
    round->kernels->multiply(&(kn_tile){weights, next, form, bundle->records[form], bundle->rows}, out);
}

void kn_store_sums(float *out, const kn_bundle *bundle, kn_band weights, const kn_sums *sums) {
    for (size_t row = 0; row < bundle->rows; row++)
        memcpy(out + kn_bundle_slot(bundle, row) * weights.matrix->rows + weights.first, sums->of[row],
               weights.count * sizeof *out);
}

size_t kn_tile_outputs(const kn_round *round, size_t matrix_rows) {
    size_t wide_tiles = round->bundle_count * matrix_rows / KN_TILE_OUTPUTS;
    return wide_tiles >= TASKS_PER_THREAD * round->cpu->threads ? KN_TILE_OUTPUTS : KN_STRIP;
}

typedef struct tasks {
    const kn_cpu *cpu;
    size_t count;
    kn_task_fn run;
    const void *job;
    _Alignas(CACHE_LINE) atomic_size_t unclaimed;
} tasks;

static void run_tasks_from(void *job, size_t task, size_t thread) {
    tasks *t = job;
    while (task < t->count) {
        size_t next = atomic_fetch_add_explicit(&t->unclaimed, 1, memory_order_relaxed);
        t->run(t->job, task, next < t->count ? next : task, kn_thread_scratch(t->cpu, thread));
        task = next;
    }
}

void kn_run_tasks(const kn_cpu *cpu, size_t count, kn_task_fn run, const void *job) {
    size_t starters = kd_min(count, cpu->threads);
    kn_pool_run(cpu->pool, starters, run_tasks_from, &(tasks){cpu, count, run, job, starters});
}
