/* numbers.h - small arithmetic on sizes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KD_LEN(array) (sizeof(array) / sizeof((array)[0]))

#define KD_KIB ((size_t)1 << 10)
#define KD_MIB ((size_t)1 << 20)
#define KD_GIB ((size_t)1 << 30)

static inline size_t kd_min(size_t a, size_t b) {
    return a < b ? a : b;
}

static inline size_t kd_max(size_t a, size_t b) {
    return a > b ? a : b;
}

static inline size_t kd_div_up(size_t n, size_t unit) {
    return n / unit + (n % unit != 0);
}

static inline size_t kd_round_up(size_t n, size_t unit) {
    return kd_div_up(n, unit) * unit;
}

/* For sizes that come from outside: these stick at SIZE_MAX, which no limit admits. */
static inline size_t kd_add_capped(size_t a, size_t b) {
    size_t sum;
    return __builtin_add_overflow(a, b, &sum) ? SIZE_MAX : sum;
}

static inline size_t kd_mul_capped(size_t a, size_t b) {
    size_t product;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}
