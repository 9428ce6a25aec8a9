/* samples.h - what the image tests share. */
#pragma once

#include <criterion/criterion.h>
#include <stdio.h>
#include <string.h>

#include "base/files.h"
#include "base/numbers.h"
#include "kimid/image/image.h"
#include "tests/support/scratch.h"

#define EXPECT_REFUSAL(call, want, words)                                                                              \
    do {                                                                                                               \
        cr_expect_eq((call), (want), "for \"%s\": %s", (words), err.message);                                          \
        cr_expect(strstr(err.message, (words)), "\"%s\" lacks \"%s\"", err.message, (words));                          \
    } while (0)

static inline kd_buffer read_fixture(const char *folder, const char *name) {
    char path[1024];
    snprintf(path, sizeof path, "%s/%s/%s", FIXTURES, folder, name);
    kd_buffer file = {0};
    kd_error err;
    cr_assert_eq(kd_read_file(path, KD_GIB, &file, &err), 0, "%s", err.message);
    return file;
}

static inline image_source source_of(const kd_buffer *file) {
    return (image_source){.bytes = file->data, .size = file->size};
}

static inline int read_config_text(const char *text, image_config *out, kd_error *err) {
    scratch_write("preprocessor_config.json", text, strlen(text));
    return image_config_read(scratch_folder(), 14, out, err);
}

static inline image_config config_from(const char *text) {
    image_config config;
    kd_error err;
    cr_assert_eq(read_config_text(text, &config, &err), 0, "%s", err.message);
    return config;
}

/* "real" or "small". */
static inline image_config fixture_config(const char *name) {
    char file[64];
    snprintf(file, sizeof file, "preprocessor_config.%s.json", name);
    KD_AUTO_BUFFER text = read_fixture("images", file);
    return config_from(text.data);
}

static inline int probe_and_decode(const image_config *config, image_source source, image_plan *plan,
                                   image_pixels **pixels, kd_error *err) {
    KD_TRY(image_probe(config, source, 0, plan, err));
    return image_decode(config, source, plan, pixels, err);
}

static inline size_t rgb_bytes(const image_pixels *pixels) {
    return pixels->grid_width * pixels->grid_height * pixels->patch * pixels->patch * 3;
}
