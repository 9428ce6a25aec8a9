/* size_text.h - byte counts as people write and read them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Reads "4096", "512M", "1.5g", "8 GiB" or "8GB". Every unit is a power of 1024. */
bool kd_size_parse(const char *text, size_t *out);

typedef struct kd_size_words {
    char text[24];
} kd_size_words;

/* "512 B", "1.5 GiB". As an argument: kd_size_format(n).text */
kd_size_words kd_size_format(size_t bytes);
