/* strips.h - reading a strip of weights into vectors, and fetching the next ones from memory meanwhile. */
#pragma once

#include "kernels/cpu/products/vector.h"

/* Some bytes of each row of a strip that is stored row by row. */
typedef struct kn_window {
    const char *bytes;
    size_t stride;
} kn_window;

/* Where the window reaches past the matrix, it is a copy in `spare`, [KN_STRIP_ROWS, width], filled up with zeros. */
KN_INLINE kn_window kn_window_of(kn_strip strip, const void *data, size_t row_bytes, size_t offset, size_t width,
                                 char *spare) {
    const char *bytes = (const char *)data + strip.first * row_bytes + offset;
    if (__builtin_expect(strip.count == KN_STRIP_ROWS && offset + width <= row_bytes, 1))
        return (kn_window){bytes, row_bytes};
    memset(spare, 0, KN_STRIP_ROWS * width);
    for (size_t row = 0; row < strip.count; row++)
        memcpy(spare + row * width, bytes + row * row_bytes, kd_min(width, row_bytes - offset));
    return (kn_window){spare, width};
}

/* Sixteen bytes from each of the rows 0, 4, 8, ... */
KN_INLINE vbytes kn_load_quarters(const char *from, size_t stride) {
#ifdef KN_FOR_AVX512
    vbytes v = _mm512_castsi128_si512(_mm_loadu_si128((const void *)from));
    v = _mm512_inserti32x4(v, _mm_loadu_si128((const void *)(from + 4 * stride)), 1);
    v = _mm512_inserti32x4(v, _mm_loadu_si128((const void *)(from + 8 * stride)), 2);
    return _mm512_inserti32x4(v, _mm_loadu_si128((const void *)(from + 12 * stride)), 3);
#else
    return _mm256_loadu2_m128i((const void *)(from + 4 * stride), (const void *)from);
#endif
}

/* Four words from `offset` on, of the rows that make the strip's vector `vector`. */
KN_INLINE void kn_load_transposed(vu out[4], kn_window window, size_t vector, size_t offset) {
    vbytes rows[4];
    KN_UNROLL
    for (size_t i = 0; i < 4; i++)
        rows[i] = kn_load_quarters(window.bytes + (vector * KN_LANES + i) * window.stride + offset, window.stride);
    vbytes low01 = KN_INTRINSIC(unpacklo_epi32)(rows[0], rows[1]),
           low23 = KN_INTRINSIC(unpacklo_epi32)(rows[2], rows[3]);
    vbytes high01 = KN_INTRINSIC(unpackhi_epi32)(rows[0], rows[1]),
           high23 = KN_INTRINSIC(unpackhi_epi32)(rows[2], rows[3]);
    out[0] = (vu)KN_INTRINSIC(unpacklo_epi64)(low01, low23);
    out[1] = (vu)KN_INTRINSIC(unpackhi_epi64)(low01, low23);
    out[2] = (vu)KN_INTRINSIC(unpacklo_epi64)(high01, high23);
    out[3] = (vu)KN_INTRINSIC(unpackhi_epi64)(high01, high23);
}

KN_INLINE vbytes kn_level_table(const int8_t levels[16], int8_t offset) {
    int8_t table[sizeof(vbytes)];
    KN_UNROLL
    for (size_t i = 0; i < sizeof table; i += 16)
        memcpy(table + i, levels, 16);
    return KN_INTRINSIC(add_epi8)((vbytes)vi_load(table), KN_INTRINSIC(set1_epi8)(offset));
}

/* The levels of the low nibbles, or with a shift of 4, of the high ones. */
KN_INLINE vi kn_look_up(vbytes table, vu codes, unsigned shift) {
    return (vi)KN_INTRINSIC(shuffle_epi8)(table, (vbytes)(codes >> shift & 0x0f0f0f0f));
}

enum { KN_MXFP4_BLOCK_BYTES = KN_BLOCK / 2 };

/* A segment of a strip of MXFP4. */
typedef struct kn_mxfp4_segment {
    uint32_t exponents[KN_SEGMENT_BLOCKS / 4][KN_STRIP_ROWS]; /* the scale bytes, four to a word */
    kn_window codes;
    char spare[KN_STRIP_ROWS * KN_SEGMENT_BLOCKS * KN_MXFP4_BLOCK_BYTES];
} kn_mxfp4_segment;

KN_INLINE void kn_open_mxfp4(kn_mxfp4_segment *out, kn_strip strip, size_t first_block) {
    size_t blocks = strip.matrix->cols / KN_BLOCK;
    kn_window scales = kn_window_of(strip, strip.matrix->scales, blocks, first_block, KN_SEGMENT_BLOCKS, out->spare);
    for (size_t row = 0; row < KN_STRIP_ROWS; row++) {
        KN_UNROLL
        for (size_t word = 0; word < KD_LEN(out->exponents); word++)
            memcpy(&out->exponents[word][row], scales.bytes + row * scales.stride + 4 * word, 4);
    }
    out->codes = kn_window_of(strip, strip.matrix->data, blocks * KN_MXFP4_BLOCK_BYTES,
                              first_block * KN_MXFP4_BLOCK_BYTES, KN_SEGMENT_BLOCKS * KN_MXFP4_BLOCK_BYTES, out->spare);
}

/* Loads the codes of one of the segment's blocks, and returns their scales as kn_mxfp4_scale does. */
KN_INLINE vf kn_load_mxfp4(vu codes[4], const kn_mxfp4_segment *from, size_t block, size_t vector) {
    kn_load_transposed(codes, from->codes, vector, block * KN_MXFP4_BLOCK_BYTES);
    vu words = (vu)vi_load(&from->exponents[block / 4][vector * KN_LANES]);
    return (vf)(words >> (unsigned)(block % 4 * 8) << 24 >> 1) * 0.5f;
}

/* The bytes of one block of a panel's rows. */
KN_INLINE size_t kn_panel_block_bytes(kn_type type) {
    static const size_t bytes[] = {[KN_F32] = KN_PANEL_ROWS * KN_BLOCK * 4,
                                   [KN_BF16] = KN_PANEL_ROWS * KN_BLOCK * 2,
                                   [KN_Q8] = sizeof(kn_q8_block),
                                   [KN_Q4] = sizeof(kn_q4_block),
                                   [KN_MXFP4] = KN_PANEL_ROWS * KN_BLOCK / 2};
    return bytes[type];
}

/* Memory to prefetch during a segment's work, a little at each step: asked for at once, it would stall the core.
 * There are two streams, one for each panel of a strip. Addresses may lie past the matrix; they are never read. */
typedef struct kn_lookahead {
    uintptr_t at, end, apart;
    size_t step; /* whole cache lines */
} kn_lookahead;

/* A packed strip is read in the order of its bytes, so one segment ahead is enough. A stored one is read across its
 * rows, which memory serves badly, so the whole next strip is fetched, in order, during this one. */
KN_INLINE kn_lookahead kn_look_ahead(const kn_tile *tile, size_t first_block, size_t steps) {
    const kn_matrix *matrix = tile->weights.matrix;
    size_t blocks = kd_div_up(matrix->cols, KN_BLOCK);
    kn_strip strip = tile->next;
    if (matrix->type == KN_Q8 || matrix->type == KN_Q4) {
        first_block += KN_SEGMENT_BLOCKS;
        if (first_block < blocks)
            strip = tile->weights;
        else
            first_block = 0;
    }
    size_t block_bytes = kn_panel_block_bytes(strip.matrix->type);
    size_t panel_bytes = strip.matrix->cols * block_bytes / KN_BLOCK;
    if (strip.matrix->type == KN_MXFP4) {
        uintptr_t scales = (uintptr_t)strip.matrix->scales + strip.first * blocks + first_block * KN_STRIP_ROWS;
        for (size_t at = 0; at < KN_SEGMENT_BLOCKS * KN_STRIP_ROWS; at += KN_CACHE_LINE)
            __builtin_prefetch((const void *)(scales + at));
    }
    uintptr_t start =
        (uintptr_t)strip.matrix->data + strip.first / KN_PANEL_ROWS * panel_bytes + first_block * block_bytes;
    size_t bytes = KN_SEGMENT_BLOCKS * block_bytes;
    return (kn_lookahead){start, start + bytes, panel_bytes, kd_div_up(bytes / KN_CACHE_LINE, steps) * KN_CACHE_LINE};
}

#ifndef HINT
#define HINT 3
#endif
KN_INLINE void kn_fetch(kn_lookahead *ahead) {
    if (ahead->at >= ahead->end)
        return;
    uintptr_t stop = ahead->at + ahead->step;
    do {
        __builtin_prefetch((const void *)ahead->at, 0, HINT);
        __builtin_prefetch((const void *)(ahead->at + ahead->apart), 0, HINT);
        ahead->at += KN_CACHE_LINE;
    } while (ahead->at < stop);
}
