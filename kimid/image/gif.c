/* gif.c - a GIF's first frame, through giflib. */
#include <gif_lib.h>
#include <string.h>

#include "base/numbers.h"
#include "kimid/image/format.h"

typedef struct reader {
    const uint8_t *next;
    size_t left;
    bool starved; /* more was asked for than the file holds */
    GifFileType *gif;
    int transparent; /* the index that a graphics control block named */
} reader;

static int read_bytes(GifFileType *gif, GifByteType *out, int wanted) {
    reader *r = gif->UserData;
    size_t count = kd_min(wanted, r->left);
    r->starved |= count < (size_t)wanted;
    memcpy(out, r->next, count);
    r->next += count;
    r->left -= count;
    return (int)count;
}

static void reader_close(reader *r) {
    if (r->gif)
        DGifCloseFile(r->gif, NULL);
}

static int fail(const reader *r, int code, kd_error *err) {
    if (r->starved)
        return image_truncated(err, "GIF");
    if (code == D_GIF_ERR_NOT_ENOUGH_MEM)
        return kd_no_memory(err);
    return image_damaged(err, "GIF", GifErrorString(code) ?: "a block is invalid");
}

static int check(const reader *r, int result, kd_error *err) {
    return result == GIF_OK ? 0 : fail(r, r->gif->Error, err);
}

static int read_extension(reader *r, kd_error *err) {
    int code;
    GifByteType *block; /* its length, then its bytes */
    GraphicsControlBlock control;
    KD_TRY(check(r, DGifGetExtension(r->gif, &code, &block), err));
    if (block && code == GRAPHICS_EXT_FUNC_CODE && DGifExtensionToGCB(block[0], block + 1, &control) == GIF_OK)
        r->transparent = control.TransparentColor;
    while (block)
        KD_TRY(check(r, DGifGetExtensionNext(r->gif, &block), err));
    return 0;
}

/* Returns 1 before a frame's pixels and 0 at the end of the file. Stray bytes between records are passed over. */
static int next_frame(reader *r, kd_error *err) {
    for (;;) {
        GifRecordType type = UNDEFINED_RECORD_TYPE;
        if (DGifGetRecordType(r->gif, &type) != GIF_OK && r->starved)
            return image_truncated(err, "GIF");
        if (type == TERMINATE_RECORD_TYPE)
            return 0;
        if (type == EXTENSION_RECORD_TYPE)
            KD_TRY(read_extension(r, err));
        if (type == IMAGE_DESC_RECORD_TYPE) {
            KD_TRY(check(r, DGifGetImageHeader(r->gif), err));
            return 1;
        }
    }
}

static int reader_open(reader *r, image_source source, kd_error *err) {
    int code = 0;
    *r = (reader){.next = source.bytes, .left = source.size, .transparent = NO_TRANSPARENT_COLOR};
    r->gif = DGifOpen(r, read_bytes, &code);
    return r->gif ? 0 : fail(r, code, err);
}

static int first_frame(reader *r, kd_error *err) {
    int found = next_frame(r, err);
    if (found == 0 || (found > 0 && (r->gif->Image.Width == 0 || r->gif->Image.Height == 0)))
        return image_damaged(err, "GIF", "it holds no picture");
    return found;
}

static int skip_frame(reader *r, kd_error *err) {
    GifByteType *block;
    do
        KD_TRY(check(r, DGifGetCodeNext(r->gif, &block), err));
    while (block);
    return next_frame(r, err);
}

static int read_header(image_source source, image_header *out, kd_error *err) {
    KD_CLEANUP(reader_close) reader r = {0};
    KD_TRY(reader_open(&r, source, err));
    out->size = (image_size){r.gif->SWidth, r.gif->SHeight};
    KD_TRY(first_frame(&r, err));
    const GifImageDesc *frame = &r.gif->Image; /* which enlarges the canvas if it must */
    out->size.width = kd_max(out->size.width, frame->Left + frame->Width);
    out->size.height = kd_max(out->size.height, frame->Top + frame->Height);
    int more;
    do
        more = skip_frame(&r, err);
    while (more > 0);
    return more;
}

/* Indexes past the colours are black; without any colours they are levels of grey. */
static void make_palette(const reader *r, uint8_t palette[256][4]) {
    const ColorMapObject *map = r->gif->Image.ColorMap ?: r->gif->SColorMap;
    for (int i = 0; i < 256; i++) {
        GifColorType colour = !map ? (GifColorType){i, i, i} : i < map->ColorCount ? map->Colors[i] : (GifColorType){0};
        memcpy(palette[i], (uint8_t[]){colour.Red, colour.Green, colour.Blue, i == r->transparent ? 0 : 255}, 4);
    }
}

static int read_pixels(reader *r, const bitmap *out, kd_error *err) {
    static const struct pass {
        int first, step;
    } PLAIN[] = {{0, 1}, {0}}, INTERLACED[] = {{0, 8}, {4, 8}, {2, 4}, {1, 2}, {0}};
    const GifImageDesc *frame = &r->gif->Image;
    KD_AUTO_FREE GifPixelType *indexes = calloc(frame->Width, 1);
    if (!indexes)
        return kd_no_memory(err);
    uint8_t palette[256][4];
    make_palette(r, palette);
    const uint8_t *canvas = palette[r->transparent == NO_TRANSPARENT_COLOR ? 0 : r->transparent];
    for (size_t i = 0; i < out->size.width * out->size.height; i++)
        memcpy(out->origin + 4 * i, canvas, 4);

    for (const struct pass *pass = frame->Interlace ? INTERLACED : PLAIN; pass->step; pass++) {
        for (int y = pass->first; y < frame->Height; y += pass->step) {
            KD_TRY(check(r, DGifGetLine(r->gif, indexes, frame->Width), err));
            for (int x = 0; x < frame->Width; x++)
                memcpy(bitmap_at(out, frame->Left + x, frame->Top + y), palette[indexes[x]], 4);
        }
    }
    return 0;
}

static int decode(image_source source, image_size size, bitmap *out, kd_error *err) {
    KD_CLEANUP(reader_close) reader r = {0};
    KD_TRY(reader_open(&r, source, err));
    KD_TRY(first_frame(&r, err));
    KD_TRY(bitmap_new(BITMAP_INDEXED, size, out, err));
    return read_pixels(&r, out, err);
}

const image_format IMAGE_GIF = {"GIF", read_header, decode};
