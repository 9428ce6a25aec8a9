#include "kimid/image/size.h"
#include "tests/image/samples.h"
#include "tests/support/random.h"

TestSuite(plan, .fini = scratch_remove);

Test(plan, sizes_equal_those_of_moonshots_processor) {
    image_config real = fixture_config("real"), small = fixture_config("small");
    KD_AUTO_BUFFER lines = read_fixture("images", "resize.tsv");
    size_t checked = 0;
    strtok(lines.data, "\n");
    for (char *line; (line = strtok(NULL, "\n")); checked++) {
        char name[8];
        image_size size, want, want_grid;
        size_t tokens;
        cr_assert_eq(sscanf(line, "%7s %zu %zu %zu %zu %*u %*u %zu %zu %zu", name, &size.width, &size.height,
                            &want.width, &want.height, &want_grid.height, &want_grid.width, &tokens),
                     8);
        const image_config *config = strcmp(name, "real") == 0 ? &real : &small;
        image_size got = image_resolve_size(config, size, 0), grid = image_grid(config, got);
        image_size capped = image_resolve_size(config, size, tokens);
        cr_expect_arr_eq(&got, &want, sizeof want, "%s", line);
        cr_expect_arr_eq(&capped, &want, sizeof want, "a cap that is met changed %s", line);
        cr_expect_arr_eq(&grid, &want_grid, sizeof grid, "%s", line);
        cr_expect_eq(image_tokens(config, got), tokens, "%s", line);
        cr_expect_leq(tokens, image_max_tokens(config), "%s", line);
    }
    cr_expect_gt(checked, 50);
}

Test(plan, a_cap_holds_after_padding) {
    image_config config = fixture_config("real");
    uint64_t seed = 1;
    for (size_t i = 0; i < 5000; i++) {
        image_size size = {1 + random_below(&seed, 4 << i % 15), 1 + random_below(&seed, 4 << i % 14)};
        size_t cap = 1 + random_below(&seed, 2 << i % 13);
        image_size got = image_resolve_size(&config, size, cap);
        cr_assert(got.width >= 1 && got.width <= size.width && got.height >= 1 && got.height <= size.height);
        cr_assert_leq(kd_div_up(got.width, 28) * kd_div_up(got.height, 28), cap, "%zux%zu", size.width, size.height);
        cr_assert_leq(image_tokens(&config, image_resolve_size(&config, size, 0)), image_max_tokens(&config));
    }
}

Test(plan, a_cap_keeps_the_shape_and_is_used_up) {
    image_config config = fixture_config("real");
    image_size got = image_resolve_size(&config, (image_size){4000, 3000}, 1200); /* 40 by 30 tokens */
    cr_expect(got.width == 1120 && got.height == 840, "%zux%zu", got.width, got.height);
}

static kd_digest key_of(const image_config *config, image_source source, size_t max_tokens) {
    image_plan plan;
    cr_assert_eq(image_probe(config, source, max_tokens, &plan, NULL), 0);
    return plan.key;
}

Test(plan, keys_differ_when_pixels_may) {
    static uint8_t frame[60 * 30 * 3], other[sizeof frame] = {[sizeof frame - 1] = 1};
    image_config config = fixture_config("real"), darker = config, shifted = config;
    darker.background.levels[1]--;
    shifted.mean[2] = 0.25F;
    image_source source = {frame, sizeof frame, {60, 30}};
    const kd_digest keys[] = {
        key_of(&config, source, 0),
        key_of(&config, source, 1),
        key_of(&darker, source, 0),
        key_of(&shifted, source, 0),
        key_of(&config, (image_source){other, sizeof other, {60, 30}}, 0),
        key_of(&config, (image_source){frame, sizeof frame, {30, 60}}, 0),
    };
    for (size_t i = 0; i < KD_LEN(keys); i++)
        for (size_t j = 0; j < i; j++)
            cr_expect_arr_neq(&keys[i], &keys[j], sizeof keys[i], "keys %zu and %zu", i, j);
}

Test(plan, a_stored_size_gives_the_same_key_under_other_limits) {
    image_config real = fixture_config("real"), small = fixture_config("small");
    KD_AUTO_BUFFER file = read_fixture("images", "exif-rotated.jpg");
    image_plan first, later;
    kd_error err = {0};
    cr_assert_eq(image_probe(&real, source_of(&file), 12, &first, NULL), 0);
    cr_assert_eq(image_probe_at(&small, source_of(&file), first.resized, &later, NULL), 0);
    cr_expect_arr_eq(&first, &later, sizeof first);
    EXPECT_REFUSAL(image_probe_at(&real, source_of(&file), (image_size){116, 76}, &later, &err), -EINVAL, "76x116");
    EXPECT_REFUSAL(image_probe_at(&real, source_of(&file), (image_size){5, 0}, &later, &err), -EINVAL, "5x0");
}
