#include <criterion/criterion.h>
#include <string.h>

#include "base/numbers.h"
#include "tests/client-lib/peer.h"
#include "tests/support/random.h"

TestSuite(sharing, .init = peer_set_up, .fini = peer_tear_down, .timeout = 60);

static char bulk[2 * PEER_FRAME_BYTES];

static const char *fill(void *bytes, size_t size, uint64_t seed) {
    for (size_t i = 0; i < size; i++)
        ((char *)bytes)[i] = (char)random_bits(&seed);
    return bytes;
}

static void expect_bytes(const kimi_reply *reply, const char *path, const char *bytes, size_t size) {
    size_t found_size;
    const void *found = kimi_value_bytes(kimi_get(reply, path), &found_size);
    cr_expect(found_size == size && memcmp(found, bytes, size) == 0, "%s differs", path);
}

Test(sharing, large_images_leave_the_frame_and_one_buffer_serves_them_in_turn) {
    for (uint64_t seed = 0; seed < 3; seed++) {
        KD_AUTO(kimi_request) *request = kimi_request_new("echo");
        kimi_set_bytes(request, "images[]", fill(bulk, sizeof bulk, seed), sizeof bulk);
        kimi_set_bytes(request, "images[]", "small", 5);
        KD_AUTO(kimi_reply) *done = call_ok(request);
        expect_bytes(done, "request.images[0]", bulk, sizeof bulk);
        expect_bytes(done, "request.images[1]", "small", 5);
        cr_expect_lt(kimi_get_int(done, "frame_bytes"), 200);
        cr_expect_eq(kimi_get_int(done, "shared_bytes"), (int64_t)sizeof bulk);
    }
}

Test(sharing, overlapping_requests_keep_their_own_bytes) {
    KD_AUTO(kimi_request) *request = kimi_request_new("echo");
    for (uint64_t seed = 0; seed < 4; seed++) {
        kimi_set_bytes(request, "data", fill(bulk, KD_MIB, seed), KD_MIB);
        kimi_set_bytes(request, "images[0]", bulk + 1, KD_MIB - 1);
        cr_assert_eq(kimi_submit(client, request, NULL), 0);
    }
    for (uint64_t seed = 0; seed < 4; seed++) {
        KD_AUTO(kimi_reply) *done = next_reply();
        expect_bytes(done, "request.data", fill(bulk, KD_MIB, seed), KD_MIB);
        expect_bytes(done, "request.images[0]", bulk + 1, KD_MIB - 1);
    }
}

Test(sharing, without_a_side_socket_bytes_go_in_the_frame_up_to_its_limit) {
    peer_stop();
    peer_start(false);
    KD_AUTO(kimi_request) *request = kimi_request_new("echo");
    kimi_set_bytes(request, "data", fill(bulk, sizeof bulk, 1), sizeof bulk);
    cr_expect_eq(kimi_submit(client, request, NULL), KIMI_TOO_LARGE);
    kimi_set_bytes(request, "data", bulk, PEER_FRAME_BYTES / 2);
    KD_AUTO(kimi_reply) *done = call_ok(request);
    expect_bytes(done, "request.data", bulk, PEER_FRAME_BYTES / 2);
}

Test(sharing, a_callers_buffer_is_read_in_place_outlives_a_restart_and_is_detached_when_freed) {
    kimi_buffer *buffer;
    cr_assert_eq(kimi_buffer_new(100, &buffer), 0);
    KD_AUTO(kimi_request) *request = kimi_request_new("echo");
    kimi_add_message(request, "user", NULL);
    kimi_add_frame(request, buffer, 10, 6, 5);
    for (uint64_t seed = 0; seed < 2; seed++) {
        const char *pixels = fill(kimi_buffer_data(buffer), 100, seed);
        KD_AUTO(kimi_reply) *done = call_ok(request);
        expect_bytes(done, "request.messages[0].content[0].data", pixels + 10, 90);
        cr_expect_eq(kimi_get_int(done, "shared_bytes"), 100);
        if (seed == 0) {
            KD_AUTO(kimi_request) *hang = kimi_request_new("hang");
            cr_assert_eq(kimi_submit(client, hang, NULL), 0);
            kimi_reply_free(next_reply());
            peer_stop();
            kimi_reply_free(next_reply());
            peer_start(true);
        }
    }
    kimi_buffer_free(buffer);
    kimi_set_text(request, "messages", NULL);
    KD_AUTO(kimi_reply) *done = call_ok(request);
    cr_expect_eq(kimi_get_int(done, "shared_bytes"), 0);
}

Test(sharing, a_frame_past_its_buffer_is_refused) {
    kimi_buffer *buffer;
    cr_assert_eq(kimi_buffer_new(0, &buffer), KIMI_INVALID);
    cr_assert_eq(kimi_buffer_new(100, &buffer), 0);
    KD_AUTO(kimi_request) *request = kimi_request_new("echo");
    kimi_add_message(request, "user", NULL);
    kimi_add_frame(request, buffer, 11, 6, 5);
    kimi_buffer_free(buffer);
    cr_expect_eq(kimi_submit(client, request, NULL), KIMI_INVALID);
}

Test(sharing, kept_rows_stay_intact_and_freed_slots_are_used_again) {
    enum { ROWS = 20 }; /* more than the ring has slots */
    kimi_reply *rows[2][ROWS];
    const void *first_row[2];
    KD_AUTO(kimi_request) *request = kimi_request_new("eval");
    kimi_set_int(request, "count", ROWS);
    for (int round = 0; round < 2; round++) {
        cr_assert_eq(kimi_submit(client, request, NULL), 0);
        for (int i = 0; i < ROWS; i++)
            rows[round][i] = next_reply();
        KD_AUTO(kimi_reply) *done = next_reply();
        cr_expect_neq(kimi_get_int(done, "request.ring"), 0);
        first_row[round] = kimi_value_bytes(kimi_get(rows[round][0], "data"), NULL);
        if (round == 1)
            kimi_close(KD_MOVE(client));
        for (int i = 0; i < ROWS; i++) {
            expect_bytes(rows[round][i], "data", memset(bulk, i, 4096), 4096);
            kimi_reply_free(rows[round][i]);
        }
    }
    cr_expect((uintptr_t)first_row[0] % 4096 == 0 && first_row[0] == first_row[1], "both lie in the first slot");
}
