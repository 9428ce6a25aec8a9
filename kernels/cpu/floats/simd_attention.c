/* simd_attention.c - the small float matrix products and the softmax that attention is made of. */
#include "base/numbers.h"
#include "kernels/cpu/floats/floats.h"
#include "kernels/cpu/simd.h"

/* A tile's sums fill the registers that the loads leave free. */
enum { TILE_ROWS = KN_LANES == 16 ? 8 : 6, TILE_VECTORS = 2 };

KN_INLINE void gemm_tile(const kn_gemm *g, size_t row, size_t column, size_t rows, size_t vectors, size_t left) {
    const float *a = g->a + row * g->a_row_step, *b = g->b + column;
    float *c = g->c + row * g->stride + column;
    size_t stride = g->stride, row_step = g->a_row_step, depth_step = g->a_depth_step;
    vf sums[TILE_ROWS][TILE_VECTORS];
    KN_UNROLL
    for (size_t i = 0; i < rows; i++) {
        KN_UNROLL
        for (size_t n = 0, at = 0; n < vectors; n++, at += KN_LANES)
            sums[i][n] = g->keep ? vf_load_some(c + i * stride + at, left) * vf_load_some(g->keep + column + at, left)
                                 : vf_all(0);
    }
    for (size_t k = g->depth; k > 0; k--, a += depth_step, b += stride) {
        vf across[TILE_VECTORS];
        KN_UNROLL
        for (size_t n = 0; n < vectors; n++)
            across[n] = vf_load_some(b + n * KN_LANES, left);
        KN_UNROLL
        for (size_t i = 0; i < rows; i++) {
            vf down = vf_all(a[i * row_step]);
            KN_UNROLL
            for (size_t n = 0; n < vectors; n++)
                sums[i][n] = vf_fma(down, across[n], sums[i][n]);
        }
    }
    KN_UNROLL
    for (size_t i = 0; i < rows; i++) {
        KN_UNROLL
        for (size_t n = 0; n < vectors; n++)
            vf_store_some(c + i * stride + n * KN_LANES, sums[i][n], left);
    }
}

KN_INLINE void gemm_rows(const kn_gemm *g, size_t row, size_t rows) {
    size_t column = 0;
    for (; column + TILE_VECTORS * KN_LANES <= g->columns; column += TILE_VECTORS * KN_LANES)
        gemm_tile(g, row, column, rows, TILE_VECTORS, KN_LANES);
    if (column + KN_LANES <= g->columns) {
        gemm_tile(g, row, column, rows, 1, KN_LANES);
        column += KN_LANES;
    }
    if (column < g->columns)
        gemm_tile(g, row, column, rows, 1, g->columns - column);
}

static void gemm(const kn_gemm *g) {
    /* Far-off positions weigh so little that their products would be slow subnormals. */
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | _MM_FLUSH_ZERO_ON);
    size_t row = 0;
    for (; row + TILE_ROWS <= g->rows; row += TILE_ROWS)
        gemm_rows(g, row, TILE_ROWS);
    for (; row + 4 <= g->rows; row += 4)
        gemm_rows(g, row, 4);
    for (; row < g->rows; row++)
        gemm_rows(g, row, 1);
    _mm_setcsr(mode);
}

static void soften(float *scores, size_t count, size_t columns, float *peak, float *total, float *keep) {
    for (size_t j = 0; j < columns; j += KN_LANES) {
        vf before = vf_load(peak + j), highest = before;
        for (size_t i = 0; i < count; i++)
            highest = vf_max(vf_load(scores + i * columns + j), highest);
        vf shrink = vf_exp(before - highest), sum = vf_load(total + j) * shrink;
        for (size_t i = 0; i < count; i++) {
            vf weight = vf_exp(vf_load(scores + i * columns + j) - highest);
            vf_store(scores + i * columns + j, weight);
            sum += weight;
        }
        vf_store(peak + j, highest);
        vf_store(total + j, sum);
        vf_store(keep + j, shrink);
    }
}

static void add_columns(float *sums, const float *x, const float *scales, size_t count, size_t columns) {
    for (size_t i = 0; i < count * columns; i += columns)
        for (size_t j = 0; j < columns; j += KN_LANES)
            vf_store(sums + i + j, vf_fma(vf_load(x + i + j), vf_load(scales + j), vf_load(sums + i + j)));
}

static void weigh_heads(float *out, const float *dots, const float *weights, size_t count, size_t columns) {
    for (size_t i = 0; i < count; i++) {
        vf sum = {0};
        for (size_t j = 0; j < columns; j += KN_LANES)
            sum = vf_fma(vf_load(weights + j), vf_max(vf_load(dots + i * columns + j), vf_all(0)), sum);
        out[i] = vf_sum(sum);
    }
}

enum { ROWS_AT_ONCE = 4, PREFETCH_ROWS = 2 * ROWS_AT_ONCE };

KN_INLINE vf load_weights(const kn_matrix *matrix, size_t row, size_t column, bool bf16) {
    size_t size = bf16 ? 2 : 4, left = matrix->cols - column;
    const char *from = (const char *)matrix->data + (row * matrix->cols + column) * size;
    __builtin_prefetch(from + PREFETCH_ROWS * matrix->cols * size);
    if (!bf16)
        return vf_load_some(from, left);
    if (__builtin_expect(left >= KN_LANES, 1))
        return vf_load_bf16(from);
    uint16_t tail[KN_LANES] = {0};
    memcpy(tail, from, left * size);
    return vf_load_bf16(tail);
}

static inline void apply_rows(float *out, kn_matrix matrix, const float *x, size_t row, size_t rows, bool bf16) {
    vf sums[ROWS_AT_ONCE] = {{0}};
    for (size_t j = 0; j < matrix.cols; j += KN_LANES) {
        vf input = vf_load_some(x + j, matrix.cols - j);
        KN_UNROLL
        for (size_t i = 0; i < rows; i++)
            sums[i] = vf_fma(load_weights(&matrix, row + i, j, bf16), input, sums[i]);
    }
    KN_UNROLL
    for (size_t i = 0; i < rows; i++)
        out[row + i] = vf_sum(sums[i]);
}

static inline void add_rows(float *out, kn_matrix matrix, const float *x, size_t row, size_t rows, bool bf16) {
    vf inputs[ROWS_AT_ONCE];
    KN_UNROLL
    for (size_t i = 0; i < rows; i++)
        inputs[i] = vf_all(x[row + i]);
    for (size_t j = 0; j < matrix.cols; j += KN_LANES) {
        vf sum = vf_load_some(out + j, matrix.cols - j);
        KN_UNROLL
        for (size_t i = 0; i < rows; i++)
            sum = vf_fma(load_weights(&matrix, row + i, j, bf16), inputs[i], sum);
        vf_store_some(out + j, sum, matrix.cols - j);
    }
}

typedef void rows_fn(float *out, kn_matrix matrix, const float *x, size_t row, size_t rows, bool bf16);

KN_INLINE void over_rows(rows_fn *step, float *out, const kn_matrix *matrix, const float *x) {
    size_t row = 0;
    for (; row + ROWS_AT_ONCE <= matrix->rows && matrix->type == KN_BF16; row += ROWS_AT_ONCE)
        step(out, *matrix, x, row, ROWS_AT_ONCE, true);
    for (; row < matrix->rows; row++)
        step(out, *matrix, x, row, 1, matrix->type == KN_BF16);
}

__attribute__((flatten)) static void apply(float *out, const kn_matrix *matrix, const float *x) {
    over_rows(apply_rows, out, matrix, x);
}

__attribute__((flatten)) static void apply_transposed(float *out, const kn_matrix *matrix, const float *x) {
    memset(out, 0, matrix->cols * sizeof *out);
    over_rows(add_rows, out, matrix, x);
}

const kn_attention_kernels KN_VARIANT(kn_attention) = {KN_LANES,    gemm,  soften,          add_columns,
                                                       weigh_heads, apply, apply_transposed};
