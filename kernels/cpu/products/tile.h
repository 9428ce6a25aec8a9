/* tile.h - the kernels behind the matrix products, which each instruction set supplies.
 *
 * A product is cut into tiles: some rows of input against some rows of the matrix, over all columns. The input rows
 * are staged first: rewritten once for the whole call as one record for each block, in the form that the kernel reads
 * fastest. Records lie as [block][row], so a kernel loads a block of weights once and runs down the rows with it.
 * docs/arithmetic.md gives the order of sums that every kernel keeps. */
#pragma once

#include "kernels/blocks.h"
#include "kernels/kernels.h"

enum {
    KN_TILE_ROWS = 64,
    KN_STRIP = KN_BLOCK, /* outputs that a kernel computes together */
    KN_TILE_OUTPUTS = 2 * KN_STRIP,
    KN_SEGMENT_BLOCKS = 8,
};

/* Added to the bits of the float 1.5 * 2^23, a block's integer sum becomes a float at no cost. */
#define KN_SUM_BIAS 0x1.8p23f

/* How input rows are staged. */
typedef enum kn_form {
    KN_FORM_FLOATS,  /* float[KN_BLOCK], filled up with zeros */
    KN_FORM_BYTES,   /* integers, for Q8 weights */
    KN_FORM_NIBBLES, /* integers, for Q4 and MXFP4 weights */
    KN_FORM_COUNT,
} kn_form;

/* Some rows of a matrix. */
typedef struct kn_band {
    const kn_matrix *matrix;
    size_t first, count; /* `first` is a multiple of KN_STRIP */
} kn_band;

typedef struct kn_tile {
    kn_band weights;
    kn_band next; /* what this thread reads afterwards, for the kernel to prefetch */
    kn_form form;
    const void *records;
    size_t rows;
} kn_tile;

/* A tile's results, by input row. Outputs past the band's count hold anything. */
typedef struct kn_sums {
    _Alignas(64) float of[KN_TILE_ROWS][KN_TILE_OUTPUTS];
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
    /* Writes the records of an integer form, `stride` bytes apart. */
    void (*stage)(kn_form form, char *records, size_t stride, kn_q8_span from);
    void (*multiply)(const kn_tile *tile, kn_sums *out);
    /* gate = act(gate, up), for a whole number of strips. */
    void (*activate)(float *gate, const float *up, size_t count, kn_activation activation);
} kn_tile_kernels;

extern const kn_tile_kernels kn_tile_kernels_scalar, kn_tile_kernels_avx2, kn_tile_kernels_avx512;

/* Blocks of activations below this are quantised to zero, which keeps the inverse of a scale finite. */
#define KN_LEAST_ROW_PEAK 0x1p-100f
