/* strips.h - reading a strip of weights into vectors whose lanes are its rows. */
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
    vu exponents[KN_SEGMENT_BLOCKS / 4][KN_STRIP_VECTORS + 1]; /* the scale bytes, four to a lane, and padding */
    kn_window codes;
    char spare[KN_STRIP_ROWS * KN_SEGMENT_BLOCKS * KN_MXFP4_BLOCK_BYTES];
} kn_mxfp4_segment;

KN_INLINE void kn_open_mxfp4(kn_mxfp4_segment *out, kn_strip strip, size_t first_block) {
    size_t blocks = strip.matrix->cols / KN_BLOCK;
    size_t within = first_block % 16; /* a load holds the scales of two segments */
    kn_window scales = kn_window_of(strip, strip.matrix->scales, blocks, first_block - within, 16, out->spare);
    for (size_t v = 0; v < KN_STRIP_VECTORS; v++) {
        vu words[4];
        kn_load_transposed(words, scales, v, 0);
        out->exponents[0][v] = within ? words[2] : words[0];
        out->exponents[1][v] = within ? words[3] : words[1];
    }
    out->codes = kn_window_of(strip, strip.matrix->data, blocks * KN_MXFP4_BLOCK_BYTES,
                              first_block * KN_MXFP4_BLOCK_BYTES, KN_SEGMENT_BLOCKS * KN_MXFP4_BLOCK_BYTES, out->spare);
}

/* Loads the codes of one of the segment's blocks, and returns their scales as kn_mxfp4_scale does. */
KN_INLINE vf kn_load_mxfp4(vu codes[4], const kn_mxfp4_segment *from, size_t block, size_t vector) {
    kn_load_transposed(codes, from->codes, vector, block * KN_MXFP4_BLOCK_BYTES);
    /* Loaded a few bytes on, each lane starts with the block's byte. */
    vu words = (vu)vi_load((const char *)&from->exponents[block / 4][vector] + block % 4);
    return (vf)(words << 23 & 0x7f800000) * 0.5f;
}
