/* slice.h - borrowed bytes, which may hold NUL. */
#pragma once

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

#include "base/buffer.h"

typedef struct kd_slice {
    const char *data;
    size_t size;
} kd_slice;

static inline kd_slice kd_slice_of(const char *text) {
    return (kd_slice){text, strlen(text)};
}

static inline kd_slice kd_buffer_slice(const kd_buffer *buffer) {
    return (kd_slice){kd_buffer_text(buffer), buffer->size};
}

static inline void kd_buffer_append_slice(kd_buffer *buffer, kd_slice slice) {
    kd_buffer_append(buffer, slice.data, slice.size);
}

static inline kd_slice kd_slice_from(kd_slice slice, size_t start) {
    return (kd_slice){slice.data + start, slice.size - start};
}

/* Byte order, with a prefix first. */
static inline int kd_slice_compare(kd_slice a, kd_slice b) {
    size_t shared = a.size < b.size ? a.size : b.size;
    int order = shared ? memcmp(a.data, b.data, shared) : 0;
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

static inline bool kd_slice_is(kd_slice slice, const char *text) {
    return kd_slice_compare(slice, kd_slice_of(text)) == 0;
}

static inline bool kd_slice_starts_with(kd_slice slice, const char *prefix) {
    size_t size = strlen(prefix);
    return slice.size >= size && kd_slice_is((kd_slice){slice.data, size}, prefix);
}

/* Without ASCII white space at either end. */
static inline kd_slice kd_slice_trim(kd_slice slice) {
    while (slice.size && isspace((unsigned char)slice.data[0]))
        slice = kd_slice_from(slice, 1);
    while (slice.size && isspace((unsigned char)slice.data[slice.size - 1]))
        slice.size--;
    return slice;
}
