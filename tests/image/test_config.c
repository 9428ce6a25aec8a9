#include "tests/image/samples.h"

#define SETTINGS(text) "{\"media_proc_cfg\": {" text "}}"
#define BACKGROUND(text) SETTINGS("\"transparent_bg_config\": {" text "}")

TestSuite(config, .fini = scratch_remove);

static void expect_background(image_background got, bool after_resize, size_t square, int corner, int other) {
    cr_expect(got.present && got.after_resize == after_resize && got.square == square);
    cr_expect(got.levels[0] == corner && got.levels[1] == other, "%d and %d", got.levels[0], got.levels[1]);
}

Test(config, an_absent_file_means_the_released_one) {
    image_config configs[2];
    cr_assert_eq(image_config_read(scratch_folder(), 14, &configs[0], NULL), 0);
    configs[1] = fixture_config("real");
    for (const image_config *c = configs; c < configs + 2; c++) {
        cr_expect(c->patch == 14 && c->patch_budget == 65536 && c->side_patches == 512);
        for (size_t i = 0; i < 3; i++)
            cr_expect(c->mean[i] == 0.5F && c->inverse_std[i] == 2);
        expect_background(c->background, true, 8, 255, 180);
    }
}

Test(config, backgrounds) {
    cr_expect_not(config_from(SETTINGS("\"transparent_bg_config\": null")).background.present);
    expect_background(config_from(BACKGROUND("")).background, false, 16, 0, 0);
    expect_background(config_from(BACKGROUND("\"pattern\": \"gray\"")).background, false, 16, 128, 128);
    const char *board = BACKGROUND("\"pattern\": \"chessboard\", \"chessboard_square_on_top_left\": false");
    expect_background(config_from(board).background, false, 16, 200, 255);
}

Test(config, as_an_editor_on_windows_saves_it) {
    image_config config = config_from("\xef\xbb\xbf\r\n" SETTINGS("\r\n\"image_std\": [1, 0.5, 0.25]\r\n") "\r\n");
    cr_expect(config.inverse_std[0] == 1 && config.inverse_std[1] == 2 && config.inverse_std[2] == 4);
}

Test(config, mistakes_are_named) {
    static const char *const CASES[][2] = {
        {"{\n\"media_proc_cfg\": }", "preprocessor_config.json: line 2"},
        {"[]", "media_proc_cfg"},
        {SETTINGS("\"patch_size\": 16"), "patch_size must be 14"},
        {SETTINGS("\"merge_kernel_size\": 3"), "merge_kernel_size must be 2"},
        {SETTINGS("\"in_patch_limit\": -1"), "in_patch_limit"},
        {SETTINGS("\"in_patch_limit\": \"many\""), "in_patch_limit"},
        {SETTINGS("\"patch_limit_on_one_side\": 513"), "from 1 to 512"},
        {SETTINGS("\"image_mean\": [0.5, 0.5]"), "image_mean"},
        {SETTINGS("\"image_std\": [0.5, 0, 0.5]"), "image_std"},
        {SETTINGS("\"transparent_bg_fill_stage\": \"never\""), "never"},
        {SETTINGS("\"transparent_bg_config\": \"white\""), "transparent_bg_config"},
        {BACKGROUND("\"pattern\": \"stripes\""), "stripes"},
        {BACKGROUND("\"pattern\": \"chessboard\", \"chessboard_square_size\": 0"), "chessboard_square_size"},
    };
    image_config config;
    kd_error err = {0};
    for (size_t i = 0; i < KD_LEN(CASES); i++)
        EXPECT_REFUSAL(read_config_text(CASES[i][0], &config, &err), -EINVAL, CASES[i][1]);
    EXPECT_REFUSAL(read_config_text(SETTINGS("\"fixed_output_tokens\": 64"), &config, &err), -ENOTSUP,
                   "fixed_output_tokens");
}
