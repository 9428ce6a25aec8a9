/* utf8.h - reading, checking and repairing UTF-8. */
#pragma once

#include <stdint.h>

#include "base/slice.h"

enum {
    KD_REPLACEMENT_CHARACTER = 0xfffd,
    KD_CODE_POINTS = 0x110000,
    KD_UTF8_ILL_FORMED = KD_CODE_POINTS,
    KD_UTF8_UNFINISHED, /* well-formed up to the end of the text */
};

typedef struct kd_character {
    uint32_t code; /* a code point, or one of the two faults */
    uint32_t size; /* of the character or of the longest start of one; at least 1 */
} kd_character;

kd_character kd_utf8_read_multibyte(kd_slice text);

/* The first character of a text that is not empty. */
static inline kd_character kd_utf8_read(kd_slice text) {
    uint8_t lead = (uint8_t)text.data[0];
    return lead < 0x80 ? (kd_character){lead, 1} : kd_utf8_read_multibyte(text);
}

/* The size of the longest prefix that is UTF-8. */
size_t kd_utf8_valid_size(kd_slice text);

static inline bool kd_utf8_is_valid(kd_slice text) {
    return kd_utf8_valid_size(text) == text.size;
}

void kd_utf8_append(kd_buffer *out, uint32_t code);
/* Appends `bytes` with U+FFFD for each ill-formed sequence, and returns how many it took: all of them, unless
 * `more_follows` and they end inside a character. */
size_t kd_utf8_repair(kd_buffer *out, kd_slice bytes, bool more_follows);
