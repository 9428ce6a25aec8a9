/* integers.c - products of Q8 rows with Q8, Q4 and MXFP4 weights.
 *
 * A segment of the strip is decoded once into bytes, which stay in the first-level cache while every input row runs
 * over them. Each step multiplies one word of a row, spread over all lanes, with one word of each matrix row. */
#include "kernels/cpu/products/strips.h"

typedef struct decoded_block {
    vi words[KN_BLOCK_WORDS][KN_STRIP_VECTORS];
    vf scales[KN_STRIP_VECTORS], unbias[KN_STRIP_VECTORS];
} decoded_block;

/* Each instruction set has its way to a block's sums, for `rows` rows whose records lie a segment apart. The sums
 * come out added to the bits of KN_SUM_BIAS. */
#ifdef KN_FOR_AVX512

enum { BYTE_ROWS = 4, NIBBLE_ROWS = 4 }; /* eight chains cover the latency of two VNNI units */

KN_INLINE vi byte_weights(vi codes) {
    return codes ^ (int32_t)(KN_BYTE_OFFSET * 0x01010101u);
}

KN_INLINE void sum_bytes(vi sums[][KN_STRIP_VECTORS], const decoded_block *w, const kn_byte_record *x, size_t rows) {
    KN_FOR_ROWS_AND_VECTORS(rows) {
        sums[r][v] = vi_all(&x[r * KN_SEGMENT_BLOCKS].start);
    }
    KN_UNROLL
    for (size_t word = 0; word < KN_BLOCK_WORDS; word++) {
        KN_FOR_ROWS_AND_VECTORS(rows) {
            vi codes = vi_all(&x[r * KN_SEGMENT_BLOCKS].words[word]);
            sums[r][v] = (vi)_mm512_dpbusd_epi32((vbytes)sums[r][v], (vbytes)w->words[word][v], (vbytes)codes);
            KN_PIN(sums[r][v]);
        }
    }
}

KN_INLINE void sum_nibbles(vi sums[][KN_STRIP_VECTORS], const decoded_block *w, const kn_nibble_record *x,
                           size_t rows) {
    sum_bytes(sums, w, x, rows);
}

#else

#ifndef MR
#define MR 2
#endif
enum { BYTE_ROWS = 1, NIBBLE_ROWS = MR }; /* more would not fit the registers */

KN_INLINE vi byte_weights(vi codes) {
    return codes;
}

KN_INLINE vi add_halves(vbytes pairs) {
    return (vi)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

/* Two products of full bytes overflow vpmaddubsw unless the unsigned side is a magnitude. So the row's sign moves to
 * the weight, as a complement, which any port can do; `start` adds what that falls short of a negation. */
KN_INLINE void sum_bytes(vi sums[][KN_STRIP_VECTORS], const decoded_block *w, const kn_byte_record *x, size_t rows) {
    KN_FOR_ROWS_AND_VECTORS(rows) {
        sums[r][v] = vi_all(&x[r * KN_SEGMENT_BLOCKS].start);
    }
    KN_UNROLL
    for (size_t word = 0; word < KN_BLOCK_WORDS; word++) {
        KN_FOR_ROWS_AND_VECTORS(rows) {
            const kn_byte_record *record = &x[r * KN_SEGMENT_BLOCKS];
            vi weights = w->words[word][v] ^ vi_all(&record->signs[word]);
            sums[r][v] += add_halves(_mm256_maddubs_epi16((vbytes)vi_all(&record->words[word]), (vbytes)weights));
            KN_PIN(sums[r][v]);
        }
    }
}

/* Half a block adds up in 16 bits. The running sum may wrap, but eight true products fit, so it ends right. */
KN_INLINE void sum_nibbles(vi sums[][KN_STRIP_VECTORS], const decoded_block *w, const kn_nibble_record *x,
                           size_t rows) {
    KN_UNROLL
    for (size_t half = 0; half < 2; half++) {
        vbytes pairs[NIBBLE_ROWS][KN_STRIP_VECTORS];
        KN_FOR_ROWS_AND_VECTORS(rows) {
            pairs[r][v] = (vbytes)vi_all(x[r * KN_SEGMENT_BLOCKS].start[half]);
        }
        KN_UNROLL
        for (size_t word = 4 * half; word < 4 * half + 4; word++) {
            KN_FOR_ROWS_AND_VECTORS(rows) {
                vi codes = vi_all(&x[r * KN_SEGMENT_BLOCKS].words[word]);
                pairs[r][v] =
                    _mm256_add_epi16(pairs[r][v], _mm256_maddubs_epi16((vbytes)w->words[word][v], (vbytes)codes));
                KN_PIN(pairs[r][v]);
            }
        }
        KN_FOR_ROWS_AND_VECTORS(rows) {
            sums[r][v] = (half ? sums[r][v] : (vi)vf_all(KN_SUM_BIAS)) + add_halves(pairs[r][v]);
            KN_PIN(sums[r][v]);
        }
    }
}

#endif

KN_INLINE void set_scales(decoded_block *out, size_t v, vf scales) {
    out->scales[v] = scales;
    out->unbias[v] = -KN_SUM_BIAS * scales;
}

KN_INLINE void set_nibbles(decoded_block *out, size_t v, size_t word, vbytes table, vu codes) {
    out->words[2 * word][v] = kn_look_up(table, codes, 0);
    out->words[2 * word + 1][v] = kn_look_up(table, codes, 4);
}

/* The index of the block that holds the strip's vector `v`. A strip of one panel reads it twice. */
KN_INLINE size_t packed_block(kn_strip strip, size_t v, size_t block) {
    size_t row = strip.first + (v * KN_LANES < strip.count ? v * KN_LANES : 0);
    return row / KN_PANEL_ROWS * (strip.matrix->cols / KN_BLOCK) + block;
}

KN_INLINE void decode_q8(decoded_block *out, kn_strip strip, size_t block) {
    KN_UNROLL
    for (size_t v = 0; v < KN_STRIP_VECTORS; v++) {
        const kn_q8_block *from = (const kn_q8_block *)strip.matrix->data + packed_block(strip, v, block);
        size_t lane = v * KN_LANES % KN_PANEL_ROWS;
        set_scales(out, v, vf_load_bf16(&from->scales[lane]));
        KN_UNROLL
        for (size_t word = 0; word < KD_LEN(from->codes); word++)
            out->words[word][v] = byte_weights(vi_load(from->codes[word][lane]));
    }
}

KN_INLINE void decode_q4(decoded_block *out, kn_strip strip, size_t block) {
    vbytes table = kn_level_table(KN_Q4_LEVELS, KN_NIBBLE_OFFSET);
    KN_UNROLL
    for (size_t v = 0; v < KN_STRIP_VECTORS; v++) {
        const kn_q4_block *from = (const kn_q4_block *)strip.matrix->data + packed_block(strip, v, block);
        size_t lane = v * KN_LANES % KN_PANEL_ROWS;
        set_scales(out, v, vf_load_bf16(&from->scales[lane]));
        KN_UNROLL
        for (size_t word = 0; word < KD_LEN(from->codes); word++)
            set_nibbles(out, v, word, table, (vu)vi_load(from->codes[word][lane]));
    }
}

KN_INLINE void decode_mxfp4(decoded_block *out, kn_strip strip, size_t first, size_t blocks, kn_lookahead *ahead) {
    vbytes table = kn_level_table(KN_MXFP4_LEVELS, KN_NIBBLE_OFFSET);
    kn_mxfp4_segment from;
    kn_open_mxfp4(&from, strip, first);
    for (size_t block = 0; block < blocks; block++) {
        kn_fetch(ahead);
        for (size_t v = 0; v < KN_STRIP_VECTORS; v++) {
            vu codes[4];
            set_scales(&out[block], v, kn_load_mxfp4(codes, &from, block, v));
            KN_UNROLL
            for (size_t word = 0; word < KD_LEN(codes); word++)
                set_nibbles(&out[block], v, word, table, codes[word]);
        }
    }
}

static void decode_segment(decoded_block *out, kn_strip shared, size_t first, size_t blocks, kn_lookahead *ahead) {
    kn_matrix matrix = *shared.matrix; /* a copy, which stores cannot alias */
    kn_strip strip = {&matrix, shared.first, shared.count};
    if (matrix.type == KN_MXFP4) {
        decode_mxfp4(out, strip, first, blocks, ahead);
        return;
    }
    for (size_t block = 0; block < blocks; block++) {
        kn_fetch(ahead);
        if (matrix.type == KN_Q8)
            decode_q8(&out[block], strip, first + block);
        else
            decode_q4(&out[block], strip, first + block);
    }
}

/* Adds a segment to the results of `rows` rows, whose records start at `first_record`. */
KN_INLINE void add_rows(float out[][KN_STRIP_ROWS], const decoded_block *weights, size_t blocks, const void *records,
                        size_t first_record, kn_lookahead *ahead, kn_form form, size_t rows) {
    const kn_byte_record *bytes = (const kn_byte_record *)records + (form == KN_FORM_BYTES ? first_record : 0);
    const kn_nibble_record *nibbles = (const kn_nibble_record *)records + (form == KN_FORM_BYTES ? 0 : first_record);
    vf totals[NIBBLE_ROWS][KN_STRIP_VECTORS];
    KN_FOR_ROWS_AND_VECTORS(rows) {
        totals[r][v] = vf_all(0);
    }
    for (size_t block = 0; block < blocks; block++) {
        const decoded_block *w = &weights[block];
        vi sums[NIBBLE_ROWS][KN_STRIP_VECTORS];
        kn_fetch(ahead);
        if (form == KN_FORM_BYTES)
            sum_bytes(sums, w, &bytes[block], rows);
        else
            sum_nibbles(sums, w, &nibbles[block], rows);
        KN_FOR_ROWS_AND_VECTORS(rows) {
            size_t record = r * KN_SEGMENT_BLOCKS + block;
            vf row_scale = vf_all(form == KN_FORM_BYTES ? bytes[record].scale : nibbles[record].scale);
            totals[r][v] = vf_fma(vf_fma((vf)sums[r][v], w->scales[v], w->unbias[v]), row_scale, totals[r][v]);
        }
    }
    KN_FOR_ROWS_AND_VECTORS(rows) {
        vf_store(&out[r][v * KN_LANES], vf_load(&out[r][v * KN_LANES]) + totals[r][v]);
    }
}

/* Runs `pass_rows` input rows at a time, and the rest singly. */
KN_INLINE void multiply(const kn_tile *tile, kn_sums *out, kn_form form, size_t pass_rows) {
    size_t rows = tile->rows, passes = rows / pass_rows + rows % pass_rows,
           row_blocks = tile->weights.matrix->cols / KN_BLOCK;
    memset(out->of, 0, rows * sizeof out->of[0]);
    for (size_t first = 0; first < row_blocks; first += KN_SEGMENT_BLOCKS) {
        size_t blocks = kd_min(KN_SEGMENT_BLOCKS, row_blocks - first), row = 0;
        decoded_block weights[KN_SEGMENT_BLOCKS];
        kn_lookahead ahead = kn_look_ahead(tile, first, blocks * (passes + 1));
        decode_segment(weights, tile->weights, first, blocks, &ahead);
        for (; row + pass_rows <= rows; row += pass_rows)
            add_rows(&out->of[row], weights, blocks, tile->records, kn_record_index(rows, row, first), &ahead, form,
                     pass_rows);
        for (; pass_rows > 1 && row < rows; row++)
            add_rows(&out->of[row], weights, blocks, tile->records, kn_record_index(rows, row, first), &ahead, form, 1);
    }
}

void KN_VARIANT(kn_multiply_bytes)(const kn_tile *tile, kn_sums *out) {
    multiply(tile, out, KN_FORM_BYTES, BYTE_ROWS);
}

void KN_VARIANT(kn_multiply_nibbles)(const kn_tile *tile, kn_sums *out) {
    multiply(tile, out, KN_FORM_NIBBLES, NIBBLE_ROWS);
}
