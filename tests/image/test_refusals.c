#include "tests/image/samples.h"
#include "tests/support/random.h"

#define BYTES(text)                                                                                                    \
    { .bytes = (text), .size = sizeof(text) - 1 }

TestSuite(refusals, .fini = scratch_remove);

static const char *const FILES[] = {"rgba.png",   "palette-alpha.png",   "exif-rotated.jpg", "progressive.jpg",
                                    "lossy.webp", "lossless-alpha.webp", "animated.gif"};

/* On a copy of the exact size, so that a sanitizer sees any read past the end. */
static int try_decode(const image_config *config, const void *bytes, size_t size, kd_error *err) {
    KD_AUTO_FREE void *copy = malloc(size);
    KD_AUTO(image_pixels) *pixels = NULL;
    image_plan plan;
    memcpy(copy, bytes, size);
    image_source source = {.bytes = copy, .size = size};
    KD_TRY(image_probe(config, source, 0, &plan, err));
    if (plan.upright.width * plan.upright.height > KD_MIB)
        return 0; /* valid, and slow */
    return image_decode(config, source, &plan, &pixels, err);
}

Test(refusals, a_file_cut_anywhere_is_truncated) {
    image_config config = fixture_config("real");
    for (size_t i = 0; i < KD_LEN(FILES); i++) {
        KD_AUTO_BUFFER file = read_fixture("images", FILES[i]);
        for (size_t size = 1; size < file.size; size += size < 400 || size + 100 > file.size ? 1 : 37) {
            kd_error err = {0};
            int r = try_decode(&config, file.data, size, &err);
            if (r != -EINVAL || (size >= 12 && !strstr(err.message, "truncated")))
                cr_assert_fail("%s, %zu bytes: %d, %s", FILES[i], size, r, err.message);
        }
    }
}

Test(refusals, lost_pixels_are_not_made_up) {
    image_config config = fixture_config("real");
    kd_error err = {0};
    KD_AUTO_BUFFER jpeg = read_fixture("images", "baseline.jpg"), png = read_fixture("images", "rgb.png");
    kd_buffer_truncate(&jpeg, jpeg.size / 2);
    kd_buffer_append_text(&jpeg, "\xff\xd9");
    EXPECT_REFUSAL(try_decode(&config, jpeg.data, jpeg.size, &err), -EINVAL, "premature end");
    png.data[png.size / 2] ^= 1;
    EXPECT_REFUSAL(try_decode(&config, png.data, png.size, &err), -EINVAL, "PNG file is damaged");
}

Test(refusals, damage_gives_pixels_or_a_message) {
    image_config config = fixture_config("small");
    uint64_t seed = 7;
    size_t refused = 0;
    for (size_t i = 0; i < 100 * KD_LEN(FILES); i++) {
        KD_AUTO_BUFFER file = read_fixture("images", FILES[i % KD_LEN(FILES)]);
        for (size_t n = 0; n <= i % 3; n++)
            file.data[random_below(&seed, i % 2 ? file.size : 64)] = (char)random_bits(&seed);
        kd_error err = {0};
        int r = try_decode(&config, file.data, file.size, &err);
        cr_assert(r == 0 || ((r == -EINVAL || r == -E2BIG) && err.message[0]), "case %zu: %d, %s", i, r, err.message);
        refused += r < 0;
    }
    cr_expect_gt(refused, 100);
}

Test(refusals, what_is_no_supported_image_is_named) {
    static const struct {
        image_source source;
        int code;
        const char *words;
    } CASES[] = {
        {BYTES("\0\0\0\030ftypheic\0\0\0\0mif1heic"), -ENOTSUP, "HEIC files are not supported as images: convert"},
        {BYTES("\0\0\0\030ftypmif1\0\0\0\0mif1heic"), -ENOTSUP, "HEIC"},
        {BYTES("\0\0\0\030ftypmif1\0\0\0\0mif1avif"), -ENOTSUP, "AVIF"},
        {BYTES("\0\0\0\030ftypisom\0\0\0\0isommp42"), -ENOTSUP, "video"},
        {BYTES("<svg/>"), -ENOTSUP, "SVG"},
        {BYTES("\xef\xbb\xbf<?xml version=\"1.0\"?>\r\n<!-- a logo -->\r\n<svg/>"), -ENOTSUP, "SVG"},
        {BYTES("%PDF-1.7\n"), -ENOTSUP, "PDF"},
        {BYTES("II*\0\10\0\0\0"), -ENOTSUP, "TIFF"},
        {BYTES("MM\0*\0\0\0\10"), -ENOTSUP, "TIFF"},
        {BYTES("BMF\0\0\0\0\0\0\0006\0\0\0"), -ENOTSUP, "BMP"},
        {BYTES("/home/me/photo.png"), -EINVAL, "not a PNG, JPEG, WebP or GIF"},
        {BYTES(""), -EINVAL, "empty"},
        {BYTES("\xff\xd8\xff\xd9"), -EINVAL, "no picture"},
        {BYTES("GIF89a\1\0\1\0\0\0\0;"), -EINVAL, "no picture"},
        {{"rgbrg", 5, {2, 1}}, -EINVAL, "has 6 bytes, but 5"},
        {{"", 0, {2, 0}}, -EINVAL, "empty"},

        /* Headers alone. */
        {BYTES("\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\1\x86\xa0\0\1\x86\xa0\10\2\0\0\0\x27\x30\x9c\x9f"), -E2BIG,
         "100000x100000"},
        {BYTES("\xff\xd8\xff\xc0\0\13\10\xff\xff\xff\xfe\1\1\21\0"), -E2BIG, "65534x65535"},
        {BYTES("RIFF\0\1\0\0WEBPVP8X\12\0\0\0\0\0\0\0\xff\x7f\0\xff\x7f\0"), -E2BIG, "32768x32768"},
        {BYTES("GIF89a\xff\xff\xff\xff\0\0\0"), -E2BIG, "65535x65535"},
        {BYTES("GIF89a\1\0\1\0\0\0\0,\xff\xff\xff\xff\1\0\1\0\0\2"), -E2BIG, "65536x65536"},
        {{"", 0, {IMAGE_MAX_SIDE + 1, 1}}, -E2BIG, "1048577x1"},
        {{"", 0, {(size_t)1 << 32, (size_t)1 << 32}}, -E2BIG, "the limit is"},
    };
    image_config config = fixture_config("real");
    for (size_t i = 0; i < KD_LEN(CASES); i++) {
        image_plan plan;
        kd_error err = {0};
        EXPECT_REFUSAL(image_probe(&config, CASES[i].source, 0, &plan, &err), CASES[i].code, CASES[i].words);
    }
}
