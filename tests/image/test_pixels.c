#include <jansson.h>
#include <sodium.h>
#include <spng.h>

#include "tests/image/samples.h"

KD_DEFINE_AUTO(json_t, json_decref)

TestSuite(pixels, .fini = scratch_remove);

static const char *text_field(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

static void expect_size(image_size got, const json_t *want, const char *width, const char *height) {
    cr_expect(got.width == (size_t)json_integer_value(json_object_get(want, width)) &&
                  got.height == (size_t)json_integer_value(json_object_get(want, height)),
              "%s: %s and %s are %zu and %zu", text_field(want, "pixels"), width, height, got.width, got.height);
}

static void expect_picture(const image_pixels *pixels, const char *name) {
    KD_AUTO_BUFFER file = read_fixture("images", name);
    size_t size = 0;
    spng_ctx *png = spng_ctx_new(0);
    spng_set_png_buffer(png, file.data, file.size);
    spng_decoded_image_size(png, SPNG_FMT_RGB8, &size);
    cr_assert_eq(size, rgb_bytes(pixels), "%s", name);
    KD_AUTO_FREE uint8_t *want = malloc(size);
    cr_assert_eq(spng_decode_image(png, want, size, SPNG_FMT_RGB8, 0), 0);
    spng_ctx_free(png);
    cr_expect_arr_eq(pixels->rgb, want, size, "%s", name);
}

static void expect_patches(const image_pixels *pixels, const char *name) {
    KD_AUTO_BUFFER want = read_fixture("images", name);
    cr_assert_eq(want.size, rgb_bytes(pixels) * sizeof(float));
    KD_AUTO_FREE float *got = malloc(want.size);
    image_cut_patches(pixels, 0, 3, got);
    image_cut_patches(pixels, 3, pixels->grid_width * pixels->grid_height - 3, got + 3 * 3 * 14 * 14);
    cr_expect_arr_eq(got, want.data, want.size);
}

static bool has_correction(const json_t *sample) {
    const char *name = text_field(sample, "image");
    return strcmp(text_field(sample, "variant"), "upstream") == 0 &&
           (strcmp(name, "grey16.png") == 0 || strcmp(name, "exif-rotated.jpg") == 0);
}

Test(pixels, equal_those_of_moonshots_processor) {
    KD_AUTO_BUFFER lines = read_fixture("images", "cases.jsonl");
    size_t checked = 0, with_patches = 0;
    for (char *line = strtok(lines.data, "\n"); line; line = strtok(NULL, "\n")) {
        KD_AUTO(json_t) *sample = json_loads(line, 0, NULL);
        if (has_correction(sample))
            continue;
        image_config config = fixture_config(text_field(sample, "config"));
        KD_AUTO_BUFFER file = read_fixture("images", text_field(sample, "image"));
        KD_AUTO(image_pixels) *pixels = NULL;
        image_plan plan;
        kd_error err;
        cr_assert_eq(probe_and_decode(&config, source_of(&file), &plan, &pixels, &err), 0, "%s: %s", line, err.message);
        expect_size(plan.upright, sample, "width", "height");
        expect_size(plan.resized, sample, "new_width", "new_height");
        expect_size(plan.grid, sample, "grid_w", "grid_h");
        cr_expect_eq(plan.tokens, (size_t)json_integer_value(json_object_get(sample, "tokens")));
        expect_picture(pixels, text_field(sample, "pixels"));
        if (text_field(sample, "patches")) {
            expect_patches(pixels, text_field(sample, "patches"));
            with_patches++;
        }
        checked++;
    }
    cr_expect(checked >= 40 && with_patches == 1, "%zu cases", checked);
}

Test(pixels, equal_pillows_for_unusual_files) {
    image_config config = fixture_config("real");
    KD_AUTO_BUFFER lines = read_fixture("image-kinds", "expected.tsv");
    size_t checked = 0;
    strtok(lines.data, "\n");
    for (char *line; (line = strtok(NULL, "\n")); checked++) {
        char name[64], want[33], got[33];
        image_size upright, resized;
        cr_assert_eq(sscanf(line, "%63s %zu %zu %zu %zu %32s", name, &upright.width, &upright.height, &resized.width,
                            &resized.height, want),
                     6);
        KD_AUTO_BUFFER file = read_fixture("image-kinds", name);
        KD_AUTO(image_pixels) *pixels = NULL;
        image_plan plan;
        kd_error err;
        cr_assert_eq(image_probe_at(&config, source_of(&file), resized, &plan, &err), 0, "%s: %s", name, err.message);
        cr_assert_eq(image_decode(&config, source_of(&file), &plan, &pixels, &err), 0, "%s: %s", name, err.message);
        cr_expect_arr_eq(&plan.upright, &upright, sizeof upright, "%s", name);
        uint8_t digest[16];
        crypto_generichash(digest, sizeof digest, pixels->rgb, rgb_bytes(pixels), NULL, 0);
        cr_expect_str_eq(sodium_bin2hex(got, sizeof got, digest, sizeof digest), want, "%s", line);
    }
    cr_expect_geq(checked, 150);
}

Test(pixels, of_a_raw_frame_equal_those_of_its_file) {
    image_config real = fixture_config("real"), small = fixture_config("small");
    KD_AUTO_BUFFER file = read_fixture("images", "rgb.png"), frame = {0};
    KD_AUTO(image_pixels) *full = NULL;
    KD_AUTO(image_pixels) *shrunk = NULL;
    image_plan plan;
    cr_assert_eq(probe_and_decode(&real, source_of(&file), &plan, &full, NULL), 0);
    for (size_t y = 0; y < plan.upright.height; y++)
        kd_buffer_append(&frame, full->rgb + y * plan.grid.width * 14 * 3, plan.upright.width * 3);
    image_source raw = {frame.data, frame.size, plan.upright};
    cr_assert_eq(probe_and_decode(&small, raw, &plan, &shrunk, NULL), 0);
    cr_expect_str_eq(plan.format, "RGB");
    expect_picture(shrunk, "expected/rgb-png.small.png");
}

/* Flattened first, a transparent image is resampled as the plain one that it has become. */
Test(pixels, may_be_flattened_before_resampling) {
    image_config config = config_from("{\"media_proc_cfg\": {\"transparent_bg_config\": {\"pattern\": \"chessboard\", "
                                      "\"chessboard_square_size\": 8, \"chessboard_gray_value\": 180}}}");
    KD_AUTO_BUFFER file = read_fixture("images", "palette-alpha.png"), frame = {0};
    KD_AUTO(image_pixels) *full = NULL;
    KD_AUTO(image_pixels) *want = NULL;
    KD_AUTO(image_pixels) *got = NULL;
    image_plan plan;
    cr_assert_eq(probe_and_decode(&config, source_of(&file), &plan, &full, NULL), 0);
    expect_picture(full, "expected/palette-alpha-png.real.png");
    for (size_t y = 0; y < plan.upright.height; y++)
        kd_buffer_append(&frame, full->rgb + y * plan.grid.width * 14 * 3, plan.upright.width * 3);
    config.patch_budget = 16;
    cr_assert_eq(probe_and_decode(&config, (image_source){frame.data, frame.size, plan.upright}, &plan, &want, NULL),
                 0);
    cr_assert_eq(probe_and_decode(&config, source_of(&file), &plan, &got, NULL), 0);
    cr_expect_lt(plan.resized.width, plan.upright.width);
    cr_expect_arr_eq(got->rgb, want->rgb, rgb_bytes(want));
}
