/* jpeg.c - JPEG through TurboJPEG. The segments are walked here, since TurboJPEG 2 hands out no EXIF, reads no header
 * with unusual chroma sampling, and takes a missing end for a mere warning. */
#include <string.h>
#include <turbojpeg.h>

#include "base/numbers.h"
#include "kimid/image/format.h"

enum { MARKER_RESTART = 0xd0, MARKER_START = 0xd8, MARKER_END = 0xd9, MARKER_EXIF = 0xe1, FRAME_BYTES = 6 };

typedef struct layout {
    image_header header;
    size_t components; /* 0 until the frame's segment is found */
} layout;

static size_t read_u16(const uint8_t *bytes) {
    return (size_t)bytes[0] << 8 | bytes[1];
}

static bool starts_frame(uint8_t marker) {
    return (marker & 0xf0) == 0xc0 && marker != 0xc4 && marker != 0xc8 && marker != 0xcc;
}

/* Passes over compressed data, fill bytes and markers without a segment. Returns the marker's code byte, or NULL. */
static const uint8_t *find_marker(const uint8_t *at, const uint8_t *end) {
    while ((at = memchr(at, 0xff, end - at)) && ++at < end)
        if (*at > 1 && *at != 0xff && (*at < MARKER_RESTART || *at > MARKER_START))
            return at;
    return NULL;
}

static void note_segment(uint8_t marker, const uint8_t *data, size_t size, layout *out) {
    if (starts_frame(marker) && !out->components && size >= FRAME_BYTES) {
        out->header.size = (image_size){.height = read_u16(data + 1), .width = read_u16(data + 3)};
        out->components = data[5];
    } else if (marker == MARKER_EXIF && !out->header.exif && size >= 6 && memcmp(data, "Exif\0", 6) == 0) {
        out->header.exif = data;
        out->header.exif_size = size;
    }
}

static int read_layout(image_source source, layout *out, kd_error *err) {
    const uint8_t *at = source.bytes, *end = at + source.size;
    *out = (layout){0};
    while ((at = find_marker(at, end))) {
        uint8_t marker = *at++;
        if (marker == MARKER_END)
            return out->components ? 0 : image_damaged(err, "JPEG", "it holds no picture");
        if (end - at < 2 || read_u16(at) > (size_t)(end - at))
            break;
        size_t length = kd_max(2, read_u16(at)); /* which counts its own two bytes */
        note_segment(marker, at + 2, length - 2, out);
        at += length;
    }
    return image_truncated(err, "JPEG");
}

static int read_header(image_source source, image_header *out, kd_error *err) {
    layout found;
    int r = read_layout(source, &found, err);
    *out = found.header;
    return r;
}

/* Warnings about quirks of cameras and editors, after which the pixels are whole. TurboJPEG has only the text. */
static bool is_harmless(const char *message) {
    static const char *const QUIRKS[] = {"extraneous bytes", "Invalid SOS parameters", "unknown JFIF revision",
                                         "Unknown Adobe color transform"};
    for (size_t i = 0; i < KD_LEN(QUIRKS); i++)
        if (strstr(message, QUIRKS[i]))
            return true;
    return false;
}

static int decode(image_source source, image_size size, bitmap *out, kd_error *err) {
    layout found;
    KD_TRY(read_layout(source, &found, err));
    bool cmyk = found.components == 4;
    KD_TRY(bitmap_new(cmyk ? BITMAP_CMYK : BITMAP_PLAIN, size, out, err));
    tjhandle decoder = tjInitDecompress();
    if (!decoder)
        return kd_no_memory(err);
    int r = tjDecompress2(decoder, source.bytes, source.size, out->origin, (int)size.width, 0, (int)size.height,
                          cmyk ? TJPF_CMYK : TJPF_RGB, TJFLAG_LIMITSCANS);
    if (r < 0) {
        const char *message = tjGetErrorStr2(decoder);
        r = is_harmless(message) ? 0 : kd_fail(err, -EINVAL, "the JPEG file cannot be decoded: %s", message);
    }
    tjDestroy(decoder);
    if (r == 0 && cmyk) /* Adobe's programs store the inks inverted */
        for (size_t i = 0; i < size.height * out->y_step; i++)
            out->origin[i] = 255 - out->origin[i];
    return r;
}

const image_format IMAGE_JPEG = {"JPEG", read_header, decode};
