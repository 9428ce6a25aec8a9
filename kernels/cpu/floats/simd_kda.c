/* simd_kda.c - KDA's convolution, decay and recurrence.
 * The columns of a head's state do not meet, so the recurrence takes one strip of them through all of a block's
 * tokens while the strip stays in the first-level cache. */
#include "kernels/cpu/floats/floats.h"
#include "kernels/cpu/simd.h"

enum { STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * KN_LANES };

static void convolve(float *out, const float *const *inputs, const float *weights, size_t stride, size_t taps,
                     size_t count) {
    for (size_t i = 0; i < count; i += KN_LANES) {
        vf sum = {0};
        for (size_t j = 0; j < taps; j++)
            sum = vf_fma(vf_load(weights + j * stride + i), vf_load(inputs[j] + i), sum);
        vf_store(out + i, sum * vf_sigmoid(sum));
    }
}

/* max(x, 0) + log(1 + y) with y = e^-|x|, and log(1 + y) = 2 atanh(y / (2 + y)) by its series. */
KN_INLINE vf softplus(vf x) {
    vf y = vf_exp(-vf_abs(x));
    vf s = y / (2 + y), series = {0};
    KN_UNROLL
    for (int power = 15; power > 0; power -= 2)
        series = vf_fma(series, s * s, vf_all(2.0f / (float)power));
    return vf_fma(s, series, vf_max(vf_all(0), x));
}

static void decay(float *out, const float *x, const float *bias, float rate, float lower_bound, size_t count) {
    for (size_t i = 0; i < count; i += KN_LANES) {
        vf f = vf_load(x + i) + vf_load(bias + i);
        vf_store(out + i, vf_exp(lower_bound != 0 ? lower_bound * vf_sigmoid(rate * f) : -rate * softplus(f)));
    }
}

typedef struct strip {
    float *values;
    size_t stride;
} strip;

/* u = beta (v - (k * decay) S). Even and odd rows have sums of their own, to hide the latency of an addition. */
KN_INLINE void correction(vf *u, const kn_kda_block *block, size_t t, size_t column, strip from, const float *decayed_k,
                          size_t vectors) {
    vf sums[2][STRIP_VECTORS] = {{{0}}};
    for (size_t i = 0; i < block->size; i += 2) {
        KN_UNROLL
        for (size_t odd = 0; odd < 2; odd++) {
            const float *row = from.values + (i + odd) * from.stride;
            KN_UNROLL
            for (size_t n = 0; n < vectors; n++)
                sums[odd][n] = vf_fma(vf_all(decayed_k[i + odd]), vf_load(row + n * KN_LANES), sums[odd][n]);
        }
    }
    KN_UNROLL
    for (size_t n = 0; n < vectors; n++) {
        vf v = vf_load(block->v + t * block->size + column + n * KN_LANES);
        u[n] = block->beta[t] * (v - (sums[0][n] + sums[1][n]));
    }
}

/* S = decay S + k u, and out = q S. */
KN_INLINE void update(const kn_kda_block *block, size_t t, size_t column, strip from, strip to, const vf *u,
                      size_t vectors, bool reads) {
    size_t size = block->size;
    const float *q = block->q + t * size, *k = block->k + t * size, *factors = block->decay + t * size;
    vf read[STRIP_VECTORS] = {{0}};
    for (size_t i = 0; i < size; i++) {
        vf key = vf_all(k[i]), factor = vf_all(factors[i]), query = vf_all(reads ? q[i] : 0);
        KN_UNROLL
        for (size_t n = 0; n < vectors; n++) {
            vf s = vf_fma(key, u[n], factor * vf_load(from.values + i * from.stride + n * KN_LANES));
            vf_store(to.values + i * to.stride + n * KN_LANES, s);
            read[n] = vf_fma(query, s, read[n]);
        }
    }
    KN_UNROLL
    for (size_t n = 0; n < vectors; n++)
        if (reads)
            vf_store(block->out + t * size + column + n * KN_LANES, read[n]);
}

/* Between its first and last token the strip is packed: at the state's own stride it would use few cache sets. */
KN_INLINE void recur_strip(const kn_kda_block *block, size_t column, const float *decayed_k, size_t vectors) {
    vf packed[KN_MAX_HEAD * STRIP_VECTORS];
    strip from = {(float *)block->state_in + column, block->size};
    for (size_t t = 0; t < block->tokens; t++) {
        strip to = {(float *)packed, vectors * KN_LANES};
        if (t + 1 == block->tokens)
            to = (strip){block->state_out + column, block->size};
        vf u[STRIP_VECTORS];
        correction(u, block, t, column, from, decayed_k + t * block->size, vectors);
        if (block->out)
            update(block, t, column, from, to, u, vectors, true);
        else
            update(block, t, column, from, to, u, vectors, false);
        from = to;
    }
}

static void recur(const kn_kda_block *block) {
    float decayed_k[KN_KDA_BLOCK * KN_MAX_HEAD];
    for (size_t i = 0; i < block->tokens * block->size; i += KN_LANES)
        vf_store(decayed_k + i, vf_load(block->k + i) * vf_load(block->decay + i));
    /* Old memories decay into subnormals, which some processors compute a hundred times slower. */
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | _MM_FLUSH_ZERO_ON);
    size_t column = 0;
    for (; column + STRIP <= block->size; column += STRIP)
        recur_strip(block, column, decayed_k, STRIP_VECTORS);
    if (column < block->size)
        recur_strip(block, column, decayed_k, STRIP_VECTORS / 2);
    _mm_setcsr(mode);
}

const kn_kda_kernels KN_VARIANT(kn_kda) = {convolve, decay, recur};
