/* pack.c - converts weights to Q8 and Q4.
 *
 * Each block tries a few scales and keeps the one with the least squared error. A scale is rounded to BF16 before the
 * codes are chosen for it. The loops have fixed lengths and sum only integers, so the compiler turns them into vector
 * code of any width without changing a bit. */
#include <assert.h>
#include <math.h>

#include "base/numbers.h"
#include "kernels/blocks.h"

enum {
    Q8_TRIES = 4,
    PEAK_BITS = 12, /* Q4 searches in fixed point, with a block's peak at 1 << PEAK_BITS */
    BF16_NAN = 0x7fc0,
};

/* Smaller blocks are stored as zero, which keeps every scale and its inverse in range. */
static const float LEAST_PEAK = 0x1p-100f;

/* The levels at which Q4 tries to place a block's peak. A scale may be negative, so both ends of the table serve. */
static const int16_t Q4_TRIES[] = {-32, 27, -34, -30};

typedef struct block {
    float values[KN_BLOCK];
    float peak; /* the largest magnitude */
} block;

static void read_block(block *out, const kn_matrix *source, size_t row, size_t index) {
    size_t first = row * source->cols + index * KN_BLOCK;
    uint32_t bits[KN_BLOCK];
    if (source->type == KN_BF16) {
        uint16_t stored[KN_BLOCK];
        memcpy(stored, (const char *)source->data + first * sizeof *stored, sizeof stored);
        for (size_t i = 0; i < KN_BLOCK; i++)
            bits[i] = (uint32_t)stored[i] << 16;
    } else {
        memcpy(bits, (const char *)source->data + first * sizeof *bits, sizeof bits);
    }
    uint32_t peak = 0; /* magnitudes order as their bits do, with NaN on top */
    for (size_t i = 0; i < KN_BLOCK; i++)
        peak = (bits[i] & INT32_MAX) > peak ? bits[i] & INT32_MAX : peak;
    memcpy(out->values, bits, sizeof bits);
    out->peak = kn_float_of_bits(peak);
}

/* In 256ths of a step, a value's low byte is its distance from the nearest code. */
static float q8_error(const block *b, uint32_t scale, float least_scale) {
    float inverse = 256 / kn_float_of_bits(scale << 16), step = kn_float_of_bits(scale << 16) / least_scale;
    int32_t sum = 0;
    for (size_t i = 0; i < KN_BLOCK; i++) {
        int16_t distance = (int16_t)((int16_t)((uint32_t)(int32_t)(b->values[i] * inverse) << 8) >> 8);
        sum += distance * distance;
    }
    return (float)sum * step * step;
}

static uint16_t quantize_q8(const block *b, int8_t codes[restrict KN_BLOCK]) {
    float least_scale = b->peak / 127.49f, least_error = INFINITY;
    uint32_t first = (kn_bits_of_float(least_scale) + 0xffff) >> 16, best = first;
    for (uint32_t scale = first; scale < first + Q8_TRIES; scale++) {
        float error = q8_error(b, scale, least_scale);
        best = error < least_error ? scale : best;
        least_error = error < least_error ? error : least_error;
    }
    float inverse = 1 / kn_float_of_bits(best << 16);
    for (size_t i = 0; i < KN_BLOCK; i++)
        codes[i] = (int8_t)((int32_t)(b->values[i] * inverse + 128.5f) - 128);
    return (uint16_t)best;
}

/* For values in half steps, rounded down, finds the nearest level, or its code. */
static void nearest_levels(int8_t out[restrict KN_BLOCK], const int8_t halves[KN_BLOCK], bool as_codes) {
    for (size_t i = 0; i < KN_BLOCK; i++) {
        int8_t found = as_codes ? 0 : KN_Q4_LEVELS[0];
#pragma GCC unroll 16
        for (size_t code = 1; code < KD_LEN(KN_Q4_LEVELS); code++) {
            int8_t below = KN_Q4_LEVELS[code - 1], above = KN_Q4_LEVELS[code];
            int8_t passed = (int8_t) - (halves[i] >= (int8_t)(below + above));
            found = (int8_t)(found + (passed & (as_codes ? 1 : above - below)));
        }
        out[i] = found;
    }
}

/* A choice of levels, scaled by least squares: the scale is agreement / norm, and the error falls by the agreement
 * times that scale. */
typedef struct q4_fit {
    int32_t agreement, norm;
} q4_fit;

static q4_fit fit_q4(const int16_t fixed[KN_BLOCK], int16_t peak_level) {
    int8_t halves[KN_BLOCK], levels[KN_BLOCK];
    int16_t factor = (int16_t)(peak_level * (2 << (16 - PEAK_BITS)));
    for (size_t i = 0; i < KN_BLOCK; i++)
        halves[i] = (int8_t)(fixed[i] * factor >> 16);
    nearest_levels(levels, halves, false);
    q4_fit fit = {0};
    for (size_t i = 0; i < KN_BLOCK; i++) {
        fit.agreement += fixed[i] * levels[i];
        fit.norm += levels[i] * levels[i];
    }
    return fit;
}

static uint16_t quantize_q4(const block *b, int8_t codes[restrict KN_BLOCK]) {
    int32_t positive = 0;
    for (size_t i = 0; i < KN_BLOCK; i++)
        positive |= b->values[i] == b->peak;
    float unit = b->peak * (float)(2 * positive - 1) / (1 << PEAK_BITS), inverse = 1 / unit;
    int16_t fixed[KN_BLOCK];
    for (size_t i = 0; i < KN_BLOCK; i++)
        fixed[i] = (int16_t)(int32_t)(b->values[i] * inverse);

    float scales[KD_LEN(Q4_TRIES)], best_gain = 0;
    size_t best = 0;
    for (size_t i = 0; i < KD_LEN(Q4_TRIES); i++) {
        q4_fit fit = fit_q4(fixed, Q4_TRIES[i]);
        scales[i] = (float)fit.agreement / (float)fit.norm;
        float gain = scales[i] * (float)fit.agreement;
        best = gain > best_gain ? i : best;
        best_gain = gain > best_gain ? gain : best_gain;
    }

    uint32_t scale = (kn_bits_of_float(scales[best] * unit) + 0x8000) >> 16;
    int8_t halves[KN_BLOCK];
    inverse = 2 / kn_float_of_bits(scale << 16);
    for (size_t i = 0; i < KN_BLOCK; i++)
        halves[i] = (int8_t)((int32_t)(b->values[i] * inverse + 128) - 128);
    nearest_levels(codes, halves, true);
    return (uint16_t)scale;
}

/* `out` starts as zeros. */
static void pack_lane(const block *b, kn_type type, void *out, size_t lane) {
    int8_t codes[KN_BLOCK];
    if (!isfinite(b->peak)) {
        (type == KN_Q8 ? ((kn_q8_block *)out)->scales : ((kn_q4_block *)out)->scales)[lane] = BF16_NAN;
    } else if (b->peak < LEAST_PEAK) {
        return;
    } else if (type == KN_Q8) {
        kn_q8_block *to = out;
        to->scales[lane] = quantize_q8(b, codes);
#pragma GCC unroll 8
        for (size_t word = 0; word < KD_LEN(to->codes); word++)
            memcpy(to->codes[word][lane], codes + 4 * word, 4);
    } else {
        kn_q4_block *to = out;
        to->scales[lane] = quantize_q4(b, codes);
        uint8_t pairs[KN_BLOCK / 2];
        for (size_t i = 0; i < sizeof pairs; i++)
            pairs[i] = (uint8_t)(codes[2 * i] | codes[2 * i + 1] << 4);
        for (size_t word = 0; word < KD_LEN(to->codes); word++)
            memcpy(to->codes[word][lane], pairs + 4 * word, 4);
    }
}

static void pack_panel(const kn_matrix *source, size_t first_row, kn_type type, char *out) {
    size_t rows = kd_min(KN_PANEL_ROWS, source->rows - first_row), block_bytes = kn_matrix_bytes(type, 1, KN_BLOCK);
    for (size_t index = 0; index < source->cols / KN_BLOCK; index++, out += block_bytes) {
        block blocks[KN_PANEL_ROWS];
        for (size_t lane = 0; lane < rows; lane++)
            read_block(&blocks[lane], source, first_row + lane, index);
        memset(out, 0, block_bytes);
        for (size_t lane = 0; lane < rows; lane++)
            pack_lane(&blocks[lane], type, out, lane);
    }
}

__attribute__((flatten, target("avx2"))) static void pack_panel_avx2(const kn_matrix *source, size_t first_row,
                                                                     kn_type type, char *out) {
    pack_panel(source, first_row, type, out);
}

void kn_pack(const kn_matrix *source, kn_type type, void *out) {
    assert(source->type == KN_F32 || source->type == KN_BF16);
    assert((type == KN_Q8 || type == KN_Q4) && source->cols % KN_BLOCK == 0);
    for (size_t row = 0; row < source->rows; row += KN_PANEL_ROWS) {
        char *panel = (char *)out + kn_matrix_bytes(type, row, source->cols);
        if (__builtin_cpu_supports("avx2"))
            pack_panel_avx2(source, row, type, panel);
        else
            pack_panel(source, row, type, panel);
    }
}
