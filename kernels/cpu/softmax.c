#include "kernels/cpu/softmax.h"

#include <float.h>
#include <math.h>
#include <stdalign.h>

/* Hidden keys are left out of the sum, not weighed by zero: a NaN among them must not reach an earlier position. */
static void add_values(const kn_cpu *cpu, kn_softmax *softmax, const kn_key_block *block, const float *weights,
                       const float *keep) {
    size_t common = block->count - block->hidden;
    kn_gemm gemm = {.c = softmax->sums,
                    .a = block->values,
                    .b = weights,
                    .keep = keep,
                    .rows = block->value_width,
                    .columns = block->columns,
                    .depth = common,
                    .a_row_step = 1,
                    .a_depth_step = block->stride,
                    .stride = block->columns};
    cpu->attention->gemm(&gemm);

    float whole[KN_MAX_COLUMNS];
    for (size_t j = 0; j < block->group; j++)
        whole[j] = 1;
    gemm.keep = whole;
    gemm.a += common * block->stride;
    gemm.columns = block->group;
    for (gemm.depth = 1; gemm.depth <= block->hidden; gemm.depth++) {
        gemm.c = softmax->sums + gemm.depth * block->group;
        gemm.b = weights + common * block->columns + gemm.depth * block->group;
        cpu->attention->gemm(&gemm);
    }
}

void kn_softmax_add(const kn_cpu *cpu, kn_softmax *softmax, const kn_key_block *block, bool first) {
    alignas(64) float scores[KN_KEY_BLOCK * KN_MAX_COLUMNS], keep[KN_MAX_COLUMNS];
    size_t columns = block->columns;
    for (size_t j = 0; first && j < columns; j++) {
        softmax->peak[j] = -FLT_MAX;
        softmax->total[j] = 0;
    }
    cpu->attention->gemm(&(kn_gemm){.c = scores,
                                    .a = block->keys,
                                    .b = block->queries,
                                    .rows = block->count,
                                    .columns = columns,
                                    .depth = block->key_width,
                                    .a_row_step = block->stride,
                                    .a_depth_step = 1,
                                    .stride = columns});
    for (size_t i = 0; i < block->hidden; i++)
        for (size_t j = 0; j < (i + 1) * block->group; j++)
            scores[(block->count - block->hidden + i) * columns + j] = -INFINITY;
    cpu->attention->soften(scores, block->count, columns, softmax->peak, softmax->total, keep);
    add_values(cpu, softmax, block, scores, first ? NULL : keep);
}

void kn_rows_to_columns(float *out, size_t columns, const float *rows, size_t stride, size_t count, size_t width,
                        float scale) {
    for (size_t i = 0; i < width; i++)
        for (size_t j = 0; j < columns; j++)
            out[i * columns + j] = j < count ? rows[j * stride + i] * scale : 0;
}
