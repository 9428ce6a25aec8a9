/* layout.h - how matrices and rows of activations lie in memory, for every back end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    KN_BLOCK = 32,         /* values that share a scale */
    KN_LAYOUT_VERSION = 1, /* raised when the bytes that kn_pack writes change */
};

typedef enum kn_type { KN_F32, KN_BF16, KN_F16, KN_Q8, KN_Q4, KN_MXFP4 } kn_type;

/* Weights, [rows, cols]. F32, BF16 and MXFP4 are row-major, as a checkpoint stores them, and may be unaligned.
 * Q8 and Q4 are what kn_pack writes, aligned to 64 bytes. */
typedef struct kn_matrix {
    kn_type type;
    size_t rows, cols;
    const void *data;
    const void *scales; /* MXFP4 only */
} kn_matrix;

/* Activations, [count, width]: F32, F16, or Q8, where a row is int8[width] and then float[width / 32]. */
typedef struct kn_rows {
    kn_type type;
    size_t count, width;
    void *data;
} kn_rows;

static inline size_t kn_row_bytes(kn_type type, size_t width) {
    return type == KN_Q8 ? width + width / KN_BLOCK * sizeof(float) : width * (type == KN_F32 ? 4 : 2);
}

static inline kn_rows kn_rows_part(kn_rows rows, size_t first, size_t count) {
    return (kn_rows){rows.type, count, rows.width, (char *)rows.data + first * kn_row_bytes(rows.type, rows.width)};
}

const char *kn_type_name(kn_type type);

/* The size of a matrix; for MXFP4, of its codes and scales together. Q8, Q4 and MXFP4 need whole blocks of columns. */
size_t kn_matrix_bytes(kn_type type, size_t rows, size_t cols);

/* Rows are packed in panels. Parts of a matrix that are cut between panels can be packed apart, and their bytes
 * follow one another. */
enum { KN_PANEL_ROWS = 16 };

/* Converts an F32 or BF16 matrix to Q8 or Q4: kn_matrix_bytes at `out`, the same on every machine. Thread-safe.
 * A block that holds a NaN or an infinity becomes all NaN. */
void kn_pack(const kn_matrix *source, kn_type type, void *out);

/* The values of one row of a matrix of any type. */
void kn_unpack_row(const kn_matrix *matrix, size_t row, float *out);
