/* png.c - PNG through libspng. A file is a signature and then chunks: length (4), type (4), data, checksum (4). */
#include <spng.h>
#include <string.h>

#include "base/buffer.h"
#include "kimid/image/format.h"

KD_DEFINE_AUTO(spng_ctx, spng_ctx_free)

enum { SIGNATURE_BYTES = 8, CHUNK_HEAD = 8, CHUNK_FRAME = 12 };

typedef struct chunk {
    const uint8_t *start;
    size_t length; /* of its data */
} chunk;

static bool is_type(chunk c, const char *type) {
    return memcmp(c.start + 4, type, 4) == 0;
}

static int next_chunk(image_source source, size_t *offset, chunk *out, kd_error *err) {
    if (*offset + CHUNK_FRAME > source.size)
        return image_truncated(err, "PNG");
    const uint8_t *start = (const uint8_t *)source.bytes + *offset;
    *out = (chunk){start, (size_t)start[0] << 24 | start[1] << 16 | start[2] << 8 | start[3]};
    *offset += CHUNK_FRAME + out->length;
    return *offset > source.size ? image_truncated(err, "PNG") : 0;
}

static int check(int result, kd_error *err) {
    if (result == SPNG_EMEM)
        return kd_no_memory(err);
    return result ? image_damaged(err, "PNG", spng_strerror(result)) : 0;
}

static int open_png(const void *bytes, size_t size, spng_ctx **png, struct spng_ihdr *ihdr, kd_error *err) {
    *png = spng_ctx_new(0);
    if (!*png)
        return kd_no_memory(err);
    KD_TRY(check(spng_set_png_buffer(*png, bytes, size), err));
    return check(spng_get_ihdr(*png, ihdr), err);
}

static int read_header(image_source source, image_header *out, kd_error *err) {
    KD_AUTO(spng_ctx) *png = NULL;
    struct spng_ihdr ihdr;
    chunk c;
    size_t offset = SIGNATURE_BYTES;
    KD_TRY(next_chunk(source, &offset, &c, err));
    KD_TRY(open_png(source.bytes, source.size, &png, &ihdr, err));
    *out = (image_header){.size = {ihdr.width, ihdr.height}};
    /* EXIF may follow the pixels, where libspng would reach it only by decoding them. */
    while (!is_type(c, "IEND")) {
        KD_TRY(next_chunk(source, &offset, &c, err));
        if (is_type(c, "eXIf")) {
            out->exif = c.start + CHUNK_HEAD;
            out->exif_size = c.length;
        }
    }
    return 0;
}

/* Without text and profiles, which the decoder would inflate to any size and we would then ignore. */
static int copy_pixel_chunks(image_source source, kd_buffer *out, kd_error *err) {
    chunk c;
    size_t offset = SIGNATURE_BYTES;
    kd_buffer_append(out, source.bytes, SIGNATURE_BYTES);
    do {
        KD_TRY(next_chunk(source, &offset, &c, err));
        if (is_type(c, "IHDR") || is_type(c, "PLTE") || is_type(c, "tRNS") || is_type(c, "IDAT") || is_type(c, "IEND"))
            kd_buffer_append(out, c.start, CHUNK_FRAME + c.length);
    } while (!is_type(c, "IEND"));
    return out->failed ? kd_no_memory(err) : 0;
}

static bitmap_kind kind_of(const struct spng_ihdr *ihdr) {
    if (ihdr->color_type == SPNG_COLOR_TYPE_INDEXED || ihdr->bit_depth == 1)
        return BITMAP_INDEXED;
    bool alpha =
        ihdr->color_type == SPNG_COLOR_TYPE_GRAYSCALE_ALPHA || ihdr->color_type == SPNG_COLOR_TYPE_TRUECOLOR_ALPHA;
    return alpha ? BITMAP_ALPHA : BITMAP_PLAIN;
}

static int decode(image_source source, image_size size, bitmap *out, kd_error *err) {
    KD_AUTO_BUFFER file = {0};
    KD_AUTO(spng_ctx) *png = NULL;
    struct spng_ihdr ihdr;
    KD_TRY(copy_pixel_chunks(source, &file, err));
    KD_TRY(open_png(file.data, file.size, &png, &ihdr, err));
    KD_TRY(bitmap_new(kind_of(&ihdr), size, out, err));
    int format = out->kind == BITMAP_PLAIN ? SPNG_FMT_RGB8 : SPNG_FMT_RGBA8;
    int flags = out->kind == BITMAP_INDEXED ? SPNG_DECODE_TRNS : 0;
    KD_TRY(check(spng_decode_image(png, out->origin, size.height * out->y_step, format, flags), err));

    /* As in Pillow, a colour key counts only for grey, and that of 2- and 4-bit grey is not scaled with the samples. */
    struct spng_trns key;
    if (out->kind == BITMAP_PLAIN && ihdr.color_type == SPNG_COLOR_TYPE_GRAYSCALE && spng_get_trns(png, &key) == 0) {
        out->keyed = true;
        out->key = ihdr.bit_depth == 16 ? key.gray >> 8 : key.gray;
    }
    return 0;
}

const image_format IMAGE_PNG = {"PNG", read_header, decode};
