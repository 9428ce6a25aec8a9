/* pixels.h - an image as the tower takes it: resampled, flattened and padded to whole tokens. It stays in bytes, a
 * quarter of the size of its patches, which are cut as they are needed. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/cleanup.h"

/* One allocation, released with free(). */
typedef struct image_pixels {
    size_t patch, grid_width, grid_height;
    float mean[3], inverse_std[3];
    uint8_t rgb[]; /* [grid_height * patch, grid_width * patch, 3] */
} image_pixels;
KD_DEFINE_AUTO(image_pixels, free)

static inline size_t image_pixels_bytes(size_t patch, size_t patches) {
    return sizeof(image_pixels) + patches * patch * patch * 3;
}

/* Normalises `count` patches, numbered row by row, into out [count, 3, patch, patch]. */
void image_cut_patches(const image_pixels *pixels, size_t first, size_t count, float *out);
