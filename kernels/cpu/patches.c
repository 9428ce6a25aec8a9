/* patches.c - the vision tower's rotation and attention. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/operations.h"
#include "kernels/cpu/softmax.h"

enum { QUERIES, KEYS, VALUES, PARTS };

static float *part_of(const kn_patch_attention *op, size_t patch, size_t part, size_t head) {
    return op->qkv + ((patch * PARTS + part) * op->heads + head) * op->head_size;
}

/* Pairs of channels turn by the patch's column and its row in turn, at falling frequencies. */
static void rotate_patch(const kn_cpu *cpu, const void *job, size_t index) {
    (void)cpu;
    const kn_patch_attention *op = job;
    size_t patch = op->first + index, pairs = op->head_size / 2;
    double ratio = pow(10000, -4.0 / (double)op->head_size), frequency = 1;
    float cosines[KN_MAX_HEAD / 2], sines[KN_MAX_HEAD / 2];
    for (size_t pair = 0; pair < pairs; pair++) {
        size_t place = pair % 2 ? patch / op->grid_width : patch % op->grid_width;
        sincosf((float)((double)place * frequency), &sines[pair], &cosines[pair]);
        frequency *= pair % 2 ? ratio : 1;
    }
    float *z = part_of(op, patch, QUERIES, 0);
    for (size_t head = 0; head < 2 * op->heads; head++) /* the keys follow the queries */
        for (size_t pair = 0; pair < pairs; pair++, z += 2) {
            float x = z[0], y = z[1];
            z[0] = x * cosines[pair] - y * sines[pair];
            z[1] = x * sines[pair] + y * cosines[pair];
        }
}

void kn_cpu_rotate_patches(kn_backend *backend, const kn_patch_attention *patches) {
    kn_for_each_row(kn_cpu_of(backend), patches->count, 2 * patches->heads * patches->head_size, rotate_patch, patches);
}

typedef struct patch_job {
    const kn_cpu *cpu;
    const kn_patch_attention *op;
    size_t tiles;
} patch_job;

/* Keys and values are copied side by side: where they lie, a whole patch apart, they would share few cache sets. */
static void gather_block(const kn_patch_attention *op, size_t head, size_t first, const kn_key_block *block) {
    size_t bytes = op->head_size * sizeof(float), last = op->grid_height * op->grid_width - 1;
    for (size_t i = 0; i < block->count; i++) {
        size_t ahead = kd_min(first + i + 4, last);
        kn_prefetch(part_of(op, ahead, KEYS, head), bytes);
        kn_prefetch(part_of(op, ahead, VALUES, head), bytes);
        memcpy((float *)block->keys + i * block->stride, part_of(op, first + i, KEYS, head), bytes);
        memcpy((float *)block->values + i * block->stride, part_of(op, first + i, VALUES, head), bytes);
    }
}

static void attend_tile(void *argument, size_t piece, size_t thread) {
    const patch_job *job = argument;
    const kn_patch_attention *op = job->op;
    size_t size = op->head_size, head = piece / job->tiles, patches = op->grid_height * op->grid_width;
    size_t start = op->first + piece % job->tiles * KN_MAX_COLUMNS;
    size_t count = kd_min(KN_MAX_COLUMNS, op->first + op->count - start);
    size_t columns = kd_round_up(count, job->cpu->attention->lanes), stride = 2 * size + 16;

    float *queries = kn_thread_scratch(job->cpu, thread), *keys = queries + size * columns;
    kn_softmax *softmax = (kn_softmax *)(keys + KN_KEY_BLOCK * stride);
    kn_rows_to_columns(queries, columns, part_of(op, start, QUERIES, head), PARTS * op->heads * size, count, size,
                       1 / sqrtf((float)size));
    kn_key_block block = {.queries = queries,
                          .keys = keys,
                          .values = keys + size,
                          .columns = columns,
                          .key_width = size,
                          .value_width = size,
                          .stride = stride};
    for (size_t first = 0; first < patches; first += block.count) {
        block.count = kd_min(KN_KEY_BLOCK, patches - first);
        gather_block(op, head, first, &block);
        kn_softmax_add(job->cpu, softmax, &block, first == 0);
    }
    for (size_t j = 0; j < count; j++)
        for (size_t i = 0; i < size; i++)
            op->out[((start + j) * op->heads + head) * size + i] = softmax->sums[i * columns + j] / softmax->total[j];
}

void kn_cpu_attend_patches(kn_backend *backend, const kn_patch_attention *patches) {
    patch_job job = {kn_cpu_of(backend), patches, kd_div_up(patches->count, KN_MAX_COLUMNS)};
    kn_pool_run(job.cpu->pool, patches->heads * job.tiles, attend_tile, &job);
}
