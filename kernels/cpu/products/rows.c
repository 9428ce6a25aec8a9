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

void KN_VARIANT(kn_quantize_span)(kn_q8_span out, const float *x) {
    for (size_t block = 0; block < out.blocks; block++, x += KN_BLOCK) {
        float peak = peak_of(x);
        bool ordinary = peak >= KN_LEAST_ROW_PEAK && isfinite(peak);
        out.scales[block] = peak < KN_LEAST_ROW_PEAK ? 0 : peak / 127;
        __m256i codes = ordinary ? round_to_bytes(x, 127 / peak) : _mm256_setzero_si256();
        memcpy(out.codes + block * KN_BLOCK, &codes, sizeof codes);
    }
}

static vf soft_cap(vf x, float bound) {
    return bound * vf_tanh(x / bound);
}

void KN_VARIANT(kn_activate)(float *gate, const float *up, size_t count, kn_activation activation) {
    for (size_t i = 0; i < count; i += KN_LANES) {
        vf raw = vf_load(gate + i);
        vf a = activation.situ ? soft_cap(raw, activation.gate_beta) : raw;
        vf b = activation.situ && activation.up_beta != 0 ? soft_cap(vf_load(up + i), activation.up_beta)
                                                          : vf_load(up + i);
        vf_store(gate + i, a * vf_sigmoid(raw) * b);
    }
}
