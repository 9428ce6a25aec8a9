/* split.h - where text divides before its bytes are merged. Both functions take UTF-8 that is valid and not empty, and
 * return the size of its first part. */
#pragma once

#include "base/slice.h"

/* Call once before the others; again does no harm. */
void split_init(void);

/* Moonshot's encoder cuts long input, and the cuts change the ids. `position` counts the characters before the text,
 * and is advanced past the part. */
size_t split_part(kd_slice text, size_t *position);
/* The next piece of a part: a word, a number, punctuation or space. */
size_t split_piece(kd_slice part);
