/* exact_math.h - exp, sigmoid and tanh, specified to the bit.
 * An expert must give the same result wherever it runs, and libm's functions differ between machines. These use only
 * operations that IEEE 754 rounds exactly, and each back end repeats them step for step. All pass a NaN on. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define KN_EXP_LEAST (-87.0f) /* below it the result is 0, never a subnormal */
#define KN_EXP_MOST 88.0f     /* above it the result stays at exp(88) */
#define KN_LOG2_E 1.44269504f
#define KN_LN2_HIGH 0.693145752f /* has so few bits that n * KN_LN2_HIGH is exact */
#define KN_LN2_LOW 1.42860677e-6f
#define KN_ROUNDER 12582912.0f /* 1.5 * 2^23: adding it leaves the nearest integer in the low bits */
#define KN_TANH_SERIES_BELOW 0.25f

/* e^x = 2^n e^r with |r| <= ln(2) / 2, and e^r by its series. The relative error is under 3e-7. */
static inline float kn_exp(float x) {
    if (x < KN_EXP_LEAST)
        return 0;
    if (x > KN_EXP_MOST)
        x = KN_EXP_MOST;
    float rounded = fmaf(x, KN_LOG2_E, KN_ROUNDER);
    float n = rounded - KN_ROUNDER;
    float r = fmaf(n, -KN_LN2_LOW, fmaf(n, -KN_LN2_HIGH, x));
    float series = fmaf(1.0f / 720, r, 1.0f / 120);
    series = fmaf(series, r, 1.0f / 24);
    series = fmaf(series, r, 1.0f / 6);
    series = fmaf(series, r, 0.5f);
    series = fmaf(series, r, 1);
    series = fmaf(series, r, 1);
    uint32_t bits;
    memcpy(&bits, &rounded, sizeof bits);
    bits = (bits + 127) << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return series * power;
}

static inline float kn_sigmoid(float x) {
    return 1 / (1 + kn_exp(-x));
}

/* Near zero the closed form cancels, so the series takes over. */
static inline float kn_tanh(float x) {
    float size = fabsf(x);
    if (!(size < KN_TANH_SERIES_BELOW))
        return copysignf(1 - 2 / (kn_exp(size + size) + 1), x);
    float square = x * x;
    float series = fmaf(62.0f / 2835, square, -17.0f / 315);
    series = fmaf(series, square, 2.0f / 15);
    series = fmaf(series, square, -1.0f / 3);
    return x * fmaf(series, square, 1);
}
