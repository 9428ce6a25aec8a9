/* format.h - the file formats, each behind the same two functions. */
#pragma once

#include "kimid/image/bitmap.h"

typedef struct image_header {
    image_size size;     /* as stored */
    const uint8_t *exif; /* inside the source, or NULL */
    size_t exif_size;
} image_header;

typedef struct image_format {
    const char *name;
    /* Also follows the file's structure to its end, so that truncation shows before any pixel is allocated.
     * `out` starts as zeros, and gets the size as soon as that is known, even if a failure follows. */
    int (*read_header)(image_source source, image_header *out, kd_error *err);
    /* `size` is the header's, within the limits. The caller releases `out` after a failure too. */
    int (*decode)(image_source source, image_size size, bitmap *out, kd_error *err);
} image_format;

extern const image_format IMAGE_PNG, IMAGE_JPEG, IMAGE_WEBP, IMAGE_GIF;

/* Goes by the first bytes, and refuses by name the other formats that it knows. */
int image_format_of(image_source source, const image_format **out, kd_error *err);

/* 1 to 8; an image whose EXIF data is absent or unreadable has 1, as in a viewer. */
int image_orientation(const image_header *header, unsigned *out, kd_error *err);

#define image_truncated(err, name) kd_fail((err), -EINVAL, "the %s file is truncated", (name))
#define image_damaged(err, name, cause) kd_fail((err), -EINVAL, "the %s file is damaged: %s", (name), (cause))
