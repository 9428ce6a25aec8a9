/* layout.c - the sizes of matrices, and the plain way to read one, to which the fast kernels are held. */
#include "kernels/layout.h"

#include <assert.h>

#include "base/numbers.h"
#include "kernels/blocks.h"

const char *kn_type_name(kn_type type) {
    static const char *const names[] = {
        [KN_F32] = "F32", [KN_BF16] = "BF16", [KN_F16] = "F16", [KN_Q8] = "Q8", [KN_Q4] = "Q4", [KN_MXFP4] = "MXFP4"};
    return names[type];
}

size_t kn_matrix_bytes(kn_type type, size_t rows, size_t cols) {
    size_t panels = kd_div_up(rows, KN_PANEL_ROWS), blocks = cols / KN_BLOCK;
    switch (type) {
    case KN_Q8:
        return kd_mul_capped(kd_mul_capped(panels, blocks), sizeof(kn_q8_block));
    case KN_Q4:
        return kd_mul_capped(kd_mul_capped(panels, blocks), sizeof(kn_q4_block));
    case KN_MXFP4:
        return kd_mul_capped(kd_mul_capped(rows, blocks), KN_BLOCK / 2 + 1);
    default:
        return kd_mul_capped(kd_mul_capped(rows, cols), kn_row_bytes(type, 1));
    }
}

static void read_nibbles(int8_t *out, const uint8_t *codes, size_t bytes, const int8_t levels[16]) {
    for (size_t i = 0; i < bytes; i++) {
        out[2 * i] = levels[codes[i] & 15];
        out[2 * i + 1] = levels[codes[i] >> 4];
    }
}

kn_levels kn_read_levels(const kn_matrix *matrix, size_t row, size_t block) {
    size_t blocks = matrix->cols / KN_BLOCK, lane = row % KN_PANEL_ROWS;
    size_t packed = row / KN_PANEL_ROWS * blocks + block;
    kn_levels out;
    if (matrix->type == KN_Q8) {
        const kn_q8_block *from = (const kn_q8_block *)matrix->data + packed;
        for (size_t word = 0; word < KD_LEN(from->codes); word++)
            memcpy(out.levels + 4 * word, from->codes[word][lane], 4);
        out.scale = kn_float_of_bf16(from->scales[lane]);
    } else if (matrix->type == KN_Q4) {
        const kn_q4_block *from = (const kn_q4_block *)matrix->data + packed;
        for (size_t word = 0; word < KD_LEN(from->codes); word++)
            read_nibbles(out.levels + 8 * word, from->codes[word][lane], 4, KN_Q4_LEVELS);
        out.scale = kn_float_of_bf16(from->scales[lane]);
    } else {
        size_t stored = row * blocks + block;
        read_nibbles(out.levels, (const uint8_t *)matrix->data + stored * KN_BLOCK / 2, KN_BLOCK / 2, KN_MXFP4_LEVELS);
        out.scale = kn_mxfp4_scale(((const uint8_t *)matrix->scales)[stored]);
    }
    return out;
}

void kn_read_values(const kn_matrix *matrix, size_t row, size_t block, float out[KN_BLOCK]) {
    assert(matrix->type != KN_F16);
    size_t first = row * matrix->cols + block * KN_BLOCK, count = kd_min(KN_BLOCK, matrix->cols - block * KN_BLOCK);
    if (matrix->type == KN_F32) {
        memset(out, 0, KN_BLOCK * sizeof *out);
        memcpy(out, (const char *)matrix->data + first * sizeof *out, count * sizeof *out);
    } else if (matrix->type == KN_BF16) {
        uint16_t stored[KN_BLOCK] = {0};
        memcpy(stored, (const char *)matrix->data + first * sizeof *stored, count * sizeof *stored);
        for (size_t i = 0; i < KN_BLOCK; i++)
            out[i] = kn_float_of_bf16(stored[i]);
    } else {
        kn_levels stored = kn_read_levels(matrix, row, block);
        for (size_t i = 0; i < KN_BLOCK; i++)
            out[i] = (float)stored.levels[i] * stored.scale;
    }
}

void kn_unpack_row(const kn_matrix *matrix, size_t row, float *out) {
    for (size_t col = 0; col < matrix->cols; col += KN_BLOCK) {
        float values[KN_BLOCK];
        kn_read_values(matrix, row, col / KN_BLOCK, values);
        memcpy(out + col, values, kd_min(KN_BLOCK, matrix->cols - col) * sizeof *out);
    }
}
