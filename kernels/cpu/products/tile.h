/* tile.h - the kernels behind the matrix products, which each instruction set supplies.
 *
 * A product is cut into tiles: a bundle of input rows against a strip of the matrix's rows, over all columns. The
 * input is staged first: rewritten once for the whole call as one record for each block, in the form that the kernel
 * reads fastest. Records lie as [segment][row][block], the order in which a kernel meets them.
 * docs/arithmetic.md gives the order of sums that every kernel keeps. */
#pragma once

#include "kernels/blocks.h"
#include "kernels/kernels.h"

enum {
    KN_BUNDLE_ROWS = 128,     /* at most */
    KN_STRIP_ROWS = KN_BLOCK, /* so that a strip of an MLP's activation is one block for `down` */
    KN_SEGMENT_BLOCKS = 8,
    KN_CACHE_LINE = 64,
};

/* Added to the bits of the float 1.5 * 2^23, a block's integer sum becomes a float at no cost. */
#define KN_SUM_BIAS 0x1.8p23f

/* Blocks of activations below this are quantised to zero, which keeps the inverse of a scale finite. */
#define KN_LEAST_ROW_PEAK 0x1p-100f

/* How input rows are staged. */
typedef enum kn_form {
    KN_FORM_FLOATS,  /* float[KN_BLOCK], filled up with zeros */
    KN_FORM_BYTES,   /* integers, for Q8 weights */
    KN_FORM_NIBBLES, /* integers, for Q4 and MXFP4 weights */
    KN_FORM_COUNT,
} kn_form;

typedef struct kn_strip {
    const kn_matrix *matrix;
    size_t first, count; /* of its rows; only the last strip is short */
} kn_strip;

typedef struct kn_tile {
    kn_strip weights;
    kn_strip next; /* what this thread reads afterwards, for the kernel to prefetch */
    kn_form form;
    const void *records;
    size_t rows;
} kn_tile;

/* A tile's results, by input row. Outputs past the strip's count hold anything. */
typedef struct kn_sums {
    _Alignas(KN_CACHE_LINE) float of[KN_BUNDLE_ROWS][KN_STRIP_ROWS];
} kn_sums;

/* Some blocks of a Q8 row. */
typedef struct kn_q8_span {
    int8_t *codes;
    float *scales;
    size_t blocks;
} kn_q8_span;

typedef struct kn_tile_kernels {
    size_t record_bytes[KN_FORM_COUNT];
    void (*quantize)(kn_q8_span out, const float *x);
    /* Writes the records of an integer form, one after another. */
    void (*stage)(kn_form form, void *records, kn_q8_span from);
    void (*multiply[KN_FORM_COUNT])(const kn_tile *tile, kn_sums *out);
    /* gate = act(gate, up) */
    void (*activate)(kn_sums *gate, const kn_sums *up, size_t rows, kn_activation activation);
} kn_tile_kernels;

extern const kn_tile_kernels kn_tile_kernels_scalar, kn_tile_kernels_avx2, kn_tile_kernels_avx512;

static inline size_t kn_record_index(size_t rows, size_t row, size_t block) {
    return (block / KN_SEGMENT_BLOCKS * rows + row) * KN_SEGMENT_BLOCKS + block % KN_SEGMENT_BLOCKS;
}
