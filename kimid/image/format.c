#include "kimid/image/format.h"

#include <string.h>

#include "base/numbers.h"

enum { MARK_REACH = 4096 };

typedef struct signature {
    const char *start; /* '?' stands for any byte */
    size_t size;
    const char *mark; /* if set, it must occur in the first MARK_REACH bytes too */
    const image_format *format;
    const char *name, *advice; /* of a format that is refused */
} signature;

#define START(text) .start = (text), .size = sizeof(text) - 1

static const signature SIGNATURES[] = {
    {START("\x89PNG"), .format = &IMAGE_PNG},
    {START("\xff\xd8\xff"), .format = &IMAGE_JPEG},
    {START("RIFF????WEBP"), .format = &IMAGE_WEBP},
    {START("GIF8"), .format = &IMAGE_GIF},
    {START("????ftyp"), .mark = "avif", .name = "AVIF", .advice = "JPEG or PNG"},
    {START("????ftyphe"), .name = "HEIC", .advice = "JPEG or PNG"},
    {START("????ftypm?f1"), .name = "HEIC", .advice = "JPEG or PNG"},
    {START("????ftyp"), .name = "video", .advice = "a JPEG or PNG of one frame"},
    {START("%PDF"), .name = "PDF", .advice = "a PNG or JPEG of each page"},
    {START("II*\0"), .name = "TIFF", .advice = "PNG or JPEG"},
    {START("MM\0*"), .name = "TIFF", .advice = "PNG or JPEG"},
    {START("BM????\0\0\0\0"), .name = "BMP", .advice = "PNG or JPEG"},
    {START("\xff\x0a"), .name = "JPEG XL", .advice = "PNG or JPEG"},
    {START("\0\0\0\x0cJXL "), .name = "JPEG XL", .advice = "PNG or JPEG"},
    {START("\0\0\0\x0cjP  "), .name = "JPEG 2000", .advice = "PNG or JPEG"},
    {START("8BPS"), .name = "Photoshop", .advice = "PNG or JPEG"},
    {START("\0\0\1\0"), .name = "ICO", .advice = "PNG"},
    {START(""), .mark = "<svg", .name = "SVG", .advice = "PNG"},
};

static bool matches(const signature *s, image_source source) {
    const char *bytes = source.bytes;
    if (source.size < s->size)
        return false;
    for (size_t i = 0; i < s->size; i++)
        if (s->start[i] != '?' && s->start[i] != bytes[i])
            return false;
    return !s->mark || memmem(bytes, kd_min(source.size, MARK_REACH), s->mark, strlen(s->mark));
}

static int read_raw_header(image_source source, image_header *out, kd_error *err) {
    out->size = source.raw;
    size_t bytes = kd_mul_capped(kd_mul_capped(source.raw.width, source.raw.height), 3);
    if (source.size != bytes)
        return kd_fail(err, -EINVAL, "a raw RGB frame of %zux%zu pixels has %zu bytes, but %zu were sent",
                       source.raw.width, source.raw.height, bytes, source.size);
    return 0;
}

/* No step writes to a plain bitmap's samples, so the caller's serve as they are. */
static int borrow_raw(image_source source, image_size size, bitmap *out, kd_error *err) {
    (void)err;
    *out = bitmap_view(BITMAP_PLAIN, size, (uint8_t *)source.bytes);
    return 0;
}

static const image_format RAW = {"RGB", read_raw_header, borrow_raw};

int image_format_of(image_source source, const image_format **out, kd_error *err) {
    if (source.raw.width || source.raw.height) {
        *out = &RAW;
        return 0;
    }
    if (source.size == 0)
        return kd_fail(err, -EINVAL, "the image file is empty");
    for (const signature *s = SIGNATURES; s < SIGNATURES + KD_LEN(SIGNATURES); s++) {
        if (!matches(s, source))
            continue;
        if (!s->format)
            return kd_fail(err, -ENOTSUP, "%s files are not supported as images: convert this one to %s", s->name,
                           s->advice);
        *out = s->format;
        return 0;
    }
    return kd_fail(err, -EINVAL, "the image is not a PNG, JPEG, WebP or GIF file");
}
