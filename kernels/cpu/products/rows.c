/* rows.c - the vector kernels on activations. A block of bytes fills 256 bits, so that width serves both sets. */
#include "kernels/cpu/products/vector.h"

static float peak_of(const float *x) {
    __m256i peak = _mm256_setzero_si256(); /* magnitudes order as their bits do, with NaN on top */
    KN_UNROLL
    for (size_t i = 0; i < KN_BLOCK; i += 8)
        peak = _mm256_max_epi32(peak, (__m256i)_mm256_loadu_ps(x + i) & _mm256_set1_epi32(INT32_MAX));
    __m128i half = _mm_max_epi32(_mm256_castsi256_si128(peak), _mm256_extracti128_si256(peak, 1));
    half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4e));
    return _mm_cvtss_f32((__m128)_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xb1)));
}

static __m256i round_to_bytes(const float *x, float factor) {
    __m256i words[4];
    KN_UNROLL
    for (size_t i = 0; i < 4; i++)
        words[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(x + 8 * i) * factor);
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(words[0], words[1]), _mm256_packs_epi32(words[2], words[3]));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

static void quantize(kn_q8_span out, const float *x) {
    for (size_t block = 0; block < out.blocks; block++, x += KN_BLOCK) {
        float peak = peak_of(x);
        bool ordinary = peak >= KN_LEAST_ROW_PEAK && isfinite(peak);
        out.scales[block] = peak < KN_LEAST_ROW_PEAK ? 0 : peak / 127;
        __m256i codes = ordinary ? round_to_bytes(x, 127 / peak) : _mm256_setzero_si256();
        memcpy(out.codes + block * KN_BLOCK, &codes, sizeof codes);
    }
}

static __m128i add_words(__m128i words) {
    words = _mm_add_epi32(words, _mm_shuffle_epi32(words, 0x4e));
    return _mm_add_epi32(words, _mm_shuffle_epi32(words, 0xb1));
}

/* Of unsigned bytes. */
static int32_t byte_sum(__m256i bytes) {
    __m256i sums = _mm256_sad_epu8(bytes, _mm256_setzero_si256());
    return _mm_cvtsi128_si32(add_words(_mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1))));
}

static __m256i even_then_odd(__m256i codes) {
    __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    return _mm256_shuffle_epi8(codes, _mm256_set_m128i(order, order));
}

#ifdef KN_FOR_AVX512

static void stage_with_offset(kn_byte_record *out, __m256i codes, int32_t offset) {
    int32_t sum = byte_sum(codes ^ _mm256_set1_epi8(INT8_MIN)) + KN_BLOCK * INT8_MIN;
    memcpy(out->words, &codes, sizeof codes);
    out->start = (int32_t)kn_bits_of_float(KN_SUM_BIAS) - offset * sum;
}

static void stage_bytes(kn_byte_record *out, __m256i codes) {
    stage_with_offset(out, codes, KN_BYTE_OFFSET);
}

static void stage_nibbles(kn_nibble_record *out, __m256i codes) {
    stage_with_offset(out, even_then_odd(codes), KN_NIBBLE_OFFSET);
}

#else

static void stage_bytes(kn_byte_record *out, __m256i codes) {
    __m256i magnitudes = _mm256_abs_epi8(codes), signs = _mm256_cmpgt_epi8(_mm256_setzero_si256(), codes);
    memcpy(out->words, &magnitudes, sizeof magnitudes);
    memcpy(out->signs, &signs, sizeof signs);
    out->start = (int32_t)kn_bits_of_float(KN_SUM_BIAS) + byte_sum(magnitudes & signs);
}

static void stage_nibbles(kn_nibble_record *out, __m256i codes) {
    __m256i words = even_then_odd(codes);
    __m256i excess = _mm256_maddubs_epi16(_mm256_set1_epi8(KN_NIBBLE_OFFSET), words);
    excess = _mm256_add_epi16(excess, _mm256_shuffle_epi32(excess, 0x4e));
    excess = _mm256_add_epi16(excess, _mm256_shuffle_epi32(excess, 0xb1));
    vi start = (vi)_mm256_sub_epi16(_mm256_setzero_si256(), excess);
    memcpy(out->words, &words, sizeof words);
    memcpy(out->start, (int32_t[]){start[0], start[4]}, sizeof out->start);
}

#endif

static void stage(kn_form form, void *records, kn_q8_span from) {
    for (size_t block = 0; block < from.blocks; block++) {
        __m256i codes = _mm256_loadu_si256((const void *)(from.codes + block * KN_BLOCK));
        if (form == KN_FORM_BYTES) {
            kn_byte_record *record = (kn_byte_record *)records + block;
            stage_bytes(record, codes);
            record->scale = from.scales[block];
        } else {
            kn_nibble_record *record = (kn_nibble_record *)records + block;
            stage_nibbles(record, codes);
            record->scale = from.scales[block];
        }
    }
}

static vf soft_cap(vf x, float bound) {
    return bound * vf_tanh(x / bound);
}

static void activate(kn_sums *gate, const kn_sums *up, size_t rows, kn_activation activation) {
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < KN_STRIP_ROWS; i += KN_LANES) {
            vf a = vf_load(&gate->of[row][i]), b = vf_load(&up->of[row][i]);
            vf gated = (activation.situ ? soft_cap(a, activation.gate_beta) : a) * vf_sigmoid(a);
            vf_store(&gate->of[row][i],
                     gated * (activation.situ && activation.up_beta != 0 ? soft_cap(b, activation.up_beta) : b));
        }
}

const kn_tile_kernels KN_VARIANT(kn_tile_kernels) = {
    .record_bytes = {[KN_FORM_FLOATS] = sizeof(float[KN_BLOCK]),
                     [KN_FORM_BYTES] = sizeof(kn_byte_record),
                     [KN_FORM_NIBBLES] = sizeof(kn_nibble_record)},
    .multiply = {[KN_FORM_FLOATS] = KN_VARIANT(kn_multiply_floats),
                 [KN_FORM_BYTES] = KN_VARIANT(kn_multiply_bytes),
                 [KN_FORM_NIBBLES] = KN_VARIANT(kn_multiply_nibbles)},
    .quantize = quantize,
    .stage = stage,
    .activate = activate,
};
