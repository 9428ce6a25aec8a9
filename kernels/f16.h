/* f16.h - the 16-bit floats of the attention caches. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

/* Rounds to nearest, ties to even. What is too large stays at +-65504; a NaN stays one. */
static inline uint16_t kn_to_f16(float x) {
    uint32_t sign = signbit(x) ? 0x8000 : 0;
    if (isnan(x))
        return 0x7e00;
    float size = fabsf(x) < 65504 ? fabsf(x) : 65504;
    uint32_t bits;
    if (size < 0x1p-14f) {
        size += 0.5f; /* whose last place is a subnormal's */
        memcpy(&bits, &size, sizeof bits);
        return (uint16_t)(sign | (bits & 0x7ff));
    }
    memcpy(&bits, &size, sizeof bits);
    bits += 0xfff + (bits >> 13 & 1);
    return (uint16_t)(sign | ((bits >> 13) - (112 << 10)));
}

static inline float kn_from_f16(uint16_t half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                 : exponent     ? (float)(1024 + fraction) * 0x1p-25f * (float)(1U << exponent)
                                : (float)fraction * 0x1p-24f;
    return half & 0x8000 ? -size : size;
}
