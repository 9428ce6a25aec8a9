/* noise_file.h - a scratch file of seeded BF16 values, and the bytes that it holds. */
#pragma once

#include <criterion/criterion.h>
#include <fcntl.h>
#include <unistd.h>

#include "tests/support/random.h"
#include "tests/support/scratch.h"
#include "weights-cache/file.h"

typedef struct noise_file {
    wc_file file;
    char *bytes;
} noise_file;

static inline void noise_file_make(noise_file *noise, size_t size, bool direct) {
    uint16_t *values = malloc(size + 1);
    cr_assert_not_null(values);
    uint64_t seed = size;
    for (size_t i = 0; i < kd_div_up(size, 2); i++)
        values[i] = (uint16_t)(0x3c00 | (random_bits(&seed) & 0x83ff));
    noise->bytes = (char *)values;
    cr_assert_eq(wc_file_open(scratch_write("noise", values, size), O_RDONLY, direct, &noise->file, NULL), 0);
}

static inline void noise_file_release(noise_file *noise) {
    wc_file_close(&noise->file);
    free(noise->bytes);
    scratch_remove();
}
