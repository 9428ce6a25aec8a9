/* vector.h - what the vector kernels of one instruction set share.
 * A vector's lanes are rows of the matrix, so no sum ever crosses lanes, and the width cannot change a result. */
#pragma once

#include "base/numbers.h"
#include "kernels/cpu/products/tile.h"
#include "kernels/cpu/simd.h"

enum { KN_STRIP_VECTORS = KN_STRIP_ROWS / KN_LANES, KN_BLOCK_WORDS = KN_BLOCK / 4 };

#ifdef KN_FOR_AVX512
typedef __m512i vbytes;
#else
typedef __m256i vbytes;
#endif

/* Records of the integer forms. A word is four codes; for nibbles, the even columns of eight and then the odd ones.
 * `start` is what a block's sum starts from, to undo an offset in the weights. */
#ifdef KN_FOR_AVX512
typedef struct kn_nibble_record {
    int32_t words[KN_BLOCK_WORDS], start;
    float scale;
} kn_nibble_record, kn_byte_record;
#else
typedef struct kn_nibble_record {
    int32_t words[KN_BLOCK_WORDS];
    int16_t start[2][2]; /* of each half of the block, and each half of a word */
    float scale;
} kn_nibble_record;

typedef struct kn_byte_record {
    int32_t words[KN_BLOCK_WORDS]; /* magnitudes */
    int32_t signs[KN_BLOCK_WORDS]; /* all ones in the byte of a negative code */
    int32_t start;
    float scale;
} kn_byte_record;
#endif

/* The multipliers take one side unsigned, so weights are raised by these. */
enum { KN_NIBBLE_OFFSET = 32, KN_BYTE_OFFSET = 128 };

void KN_VARIANT(kn_multiply_bytes)(const kn_tile *tile, kn_sums *out);
void KN_VARIANT(kn_multiply_nibbles)(const kn_tile *tile, kn_sums *out);
void KN_VARIANT(kn_multiply_floats)(const kn_tile *tile, kn_sums *out);

KN_INLINE vi vi_all(const void *word) {
    int32_t value;
    memcpy(&value, word, sizeof value);
    return (vi)KN_INTRINSIC(set1_epi32)(value);
}

KN_INLINE vi vi_load(const void *from) {
    return (vi)vf_load(from);
}

/* Keeps the compiler from regrouping or moving a chain of sums: it would run out of registers, or out of
 * independent work. */
#ifdef KN_SIMDE
#define KN_PIN(vector) ((void)0)
#else
#define KN_PIN(vector) __asm__ volatile("" : "+v"(vector))
#endif

/* Makes the compiler load through the pointer again. It would rather keep what it has loaded, and then spills it. */
KN_INLINE const void *kn_afresh(const void *pointer) {
    __asm__ volatile("" : "+r"(pointer));
    return pointer;
}

/* Unrolled, with `r` for the input row and `v` for the vector of the strip. */
#define KN_FOR_GRID(rows, vectors)                                                                                     \
    KN_UNROLL                                                                                                          \
    for (size_t r = 0; r < (rows); r++)                                                                                \
        KN_UNROLL                                                                                                      \
    for (size_t v = 0; v < (vectors); v++)
