/* softmax.h - attention of up to KN_MAX_COLUMNS queries, one block of keys after another, in constant memory.
 * Each query has a column of its own, so its bits do not depend on the queries beside it. */
#pragma once

#include "kernels/cpu/backend.h"

enum { KN_MAX_COLUMNS = 64, KN_KEY_BLOCK = KN_PAGE_POSITIONS };

/* A column's result so far is sums / total. */
typedef struct kn_softmax {
    float peak[KN_MAX_COLUMNS], total[KN_MAX_COLUMNS];
    float sums[]; /* [value_width, columns] */
} kn_softmax;

typedef struct kn_key_block {
    const float *queries; /* [key_width, columns], already scaled */
    const float *keys, *values;
    size_t columns, key_width, value_width;
    size_t stride; /* between keys, and between values */
    size_t count;  /* at most KN_KEY_BLOCK */
    /* Causality: with `hidden` above 0, the columns form hidden + 1 groups of `group`. The first group does not see
     * the last `hidden` keys, and each later one sees one more. */
    size_t hidden, group;
} kn_key_block;

static inline size_t kn_softmax_bytes(size_t value_width, size_t columns) {
    return sizeof(kn_softmax) + value_width * columns * sizeof(float);
}

void kn_softmax_add(const kn_cpu *cpu, kn_softmax *softmax, const kn_key_block *block, bool first);

/* Writes `count` rows of `width`, scaled, as the first columns of out [width, columns], and zeroes the others. */
void kn_rows_to_columns(float *out, size_t columns, const float *rows, size_t stride, size_t count, size_t width,
                        float scale);
