#include <criterion/criterion.h>
#include <string.h>

#include "base/files.h"
#include "base/numbers.h"
#include "base/size_text.h"
#include "tests/support/scratch.h"

TestSuite(files, .fini = scratch_remove);

Test(error, context_goes_before_the_cause) {
    kd_error err;
    cr_expect_eq(kd_fail(&err, -EINVAL, "found %d", 7), -EINVAL);
    cr_expect_eq(kd_fail(&err, err.code, "a.json: %s", err.message), -EINVAL);
    cr_expect_str_eq(err.message, "a.json: found 7");
}

Test(error, a_long_message_is_cut_between_characters) {
    KD_AUTO_BUFFER text = {0};
    for (int i = 0; i < 1000; i++)
        kd_buffer_append_text(&text, "語");
    kd_error err;
    kd_error_set(&err, -EINVAL, "%s", text.data);
    cr_expect_gt(strlen(err.message), 700);
    cr_expect_eq(strlen(err.message) % 3, 0);
}

Test(buffer, a_failure_sticks_and_keeps_the_bytes) {
    KD_AUTO_BUFFER buffer = {0};
    kd_buffer_printf(&buffer, "%s-%d", "a", 1);
    cr_expect_null(kd_buffer_extend(&buffer, SIZE_MAX - 2));
    kd_buffer_append_text(&buffer, "more");
    cr_expect(buffer.failed);
    cr_expect_str_eq(buffer.data, "a-1");
}

Test(sizes, are_read_as_people_type_them) {
    static const struct {
        const char *text;
        size_t bytes;
    } good[] = {{"0", 0}, {"4096", 4096}, {"512M", 536870912}, {"1.5g", 1610612736}, {"2 KiB", 2048}, {"1kb", 1024}};
    for (size_t i = 0; i < KD_LEN(good); i++) {
        size_t bytes = 1;
        cr_expect(kd_size_parse(good[i].text, &bytes) && bytes == good[i].bytes, "%s", good[i].text);
    }
    static const char *const bad[] = {"", "G", "-1G", "nan", "0x10", "1e3", "1,5G", "8X", "8Gi", "99999999P"};
    for (size_t i = 0, bytes; i < KD_LEN(bad); i++)
        cr_expect_not(kd_size_parse(bad[i], &bytes), "%s", bad[i]);
    kd_size_words words = kd_size_format(1610612736);
    cr_expect_str_eq(words.text, "1.5 GiB");
}

Test(files, text_loses_its_byte_order_mark) {
    KD_AUTO_BUFFER text = {0};
    cr_assert_eq(kd_read_text_file(scratch_write("a", "\xef\xbb\xbfhi", 5), 5, &text, NULL), 0);
    cr_expect_str_eq(text.data, "hi");
}

Test(files, refusals_name_the_file) {
    KD_AUTO_BUFFER text = {0};
    kd_error err;
    cr_expect_eq(kd_read_file(scratch_write("big", "12345", 5), 4, &text, &err), -E2BIG);
    cr_expect_not_null(strstr(err.message, "/big"));
    cr_expect_eq(kd_read_file(scratch_path("absent"), 4, &text, &err), -ENOENT);
    cr_expect_not_null(strstr(err.message, "/absent: No such file"));
}
