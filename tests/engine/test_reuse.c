/* What is computed again, counted in positions. Every result is also held to "same as cold". */
#include "tests/engine/rig.h"

TestSuite(reuse, .fini = rig_free);

static void start(const fixture *f) {
    rig_load(f);
    rig_start();
}

static const fixture LINEAR = {"tiny-linear", QUANT_Q8}, K3 = {"tiny-k3", QUANT_Q8};

Test(reuse, an_edit_in_any_turn_computes_from_the_edit) {
    start(&LINEAR);
    context *chat = context_new(1, 4000);
    for (size_t turn = 1; turn <= 20; turn++)
        chat->turn_ends[chat->turn_count++] = 200 * turn;
    cr_assert_eq(warm(chat).computed, 4000);
    static const size_t edits[] = {3650, 1950, 450};
    for (size_t i = 0; i < KD_LEN(edits); i++) {
        context *edited = context_prefix(chat, edits[i] + 50);
        edited->tokens[edits[i]] ^= 1;
        engine_usage usage = run(edited, 0);
        cr_assert_eq(usage.reused, edits[i]);
        cr_assert_lt(usage.replayed, 200, "a snapshot stands about where the turn began");
    }
}

Test(reuse, an_edit_in_one_long_message_replays_a_bounded_stretch) {
    start(&LINEAR);
    context *message = context_new(1, 2500);
    warm(message);
    engine_usage usage = warm(context_append(context_prefix(message, 2400), 2, 5));
    cr_assert(usage.computed == 5 && usage.replayed == 2400 - 2304);
    usage = run(context_append(context_prefix(message, 1400), 2, 5), 0);
    cr_assert(usage.computed == 5 && usage.replayed == 1400 - 1024);
    usage = run(context_append(context_prefix(message, 1400), 3, 5), 0);
    cr_assert(usage.computed == 5 && usage.replayed == 0, "a snapshot stays where contexts parted");
}

ON_EVERY_FIXTURE(reuse, regenerating_computes_one_position) {
    start(tiny);
    context *prompt = context_new(1, 150);
    request *first = request_submit(request_new(prompt, 70));
    cr_assert_eq(request_check(first).computed, 150);
    engine_usage usage = run(prompt, 70);
    cr_assert(usage.computed == 1 && usage.replayed == 0);

    usage = run(context_append(&first->context, 2, 10), 0);
    cr_assert(usage.computed == 11 && usage.replayed == 0, "the next turn starts at the last token generated");
}

ON_EVERY_FIXTURE(reuse, all_of_the_state_is_restored_at_one_position) {
    start(tiny);
    static const size_t cuts[] = {1, 2, 3, 4, 63, 64, 65, 100};
    for (size_t i = 0; i < KD_LEN(cuts); i++) {
        context *whole = context_new(10 + i, cuts[i] + 9);
        warm(context_prefix(whole, cuts[i]));
        engine_usage usage = run(whole, 3);
        cr_assert(usage.reused == cuts[i] && usage.replayed == 0, "from a snapshot at %zu", cuts[i]);
    }
    context *history = context_new(1, 130);
    warm(history);
    for (size_t i = KD_LEN(cuts); i-- > 0;)
        cr_assert_eq(run(context_append(context_prefix(history, cuts[i]), 30 + i, 9), 3).reused, cuts[i], "by replay");
}

Test(reuse, where_a_prompt_was_cut_changes_nothing) {
    start(&(fixture){"tiny-k31", QUANT_Q8});
    context *whole = context_new(1, 2049);
    run(context_prefix(whole, 1), 150);
    request *at_once = request_new(whole, 0), *resumed = request_new(whole, 0);
    at_once->task.uid = 1;
    cr_assert_eq(request_await(request_submit(at_once))->usage.reused, 0);

    static const size_t cuts[] = {1, 63, 64, 511, 2048};
    for (size_t i = 1; i < KD_LEN(cuts); i++)
        cr_assert_eq(warm(context_prefix(whole, cuts[i])).reused, cuts[i - 1]);
    cr_assert_eq(request_await(request_submit(resumed))->usage.computed, 1);
    cr_assert(resumed->results == 1 && resumed->checksums[2048] == at_once->checksums[2048]);
}

Test(reuse, wanted_rows_are_computed_and_the_rest_reused) {
    start(&LINEAR);
    context *c = context_new(1, 700);
    warm(c);
    request *hidden = request_rows(request_new(c, 0), 100, 550);
    hidden->task.hidden = true;
    cr_assert_eq(request_check(request_submit(hidden)).reused, 100);
}

Test(reuse, another_owner_has_nothing_cached) {
    start(&LINEAR);
    context *c = context_new(1, 100);
    run(c, 0);
    request *other_user = request_new(c, 0), *other_scope = request_new(c, 0);
    other_user->task.uid = 1;
    other_scope->task.scope = "key";
    request_submit(other_user);
    request_submit(other_scope);
    cr_assert_eq(request_check(other_user).computed, 100);
    cr_assert_eq(request_check(other_scope).computed, 100);
    cr_assert_eq(run(c, 0).computed, 1);
}

Test(reuse, requests_that_arrive_together_compute_a_prefix_once) {
    start(&LINEAR);
    request *all[5];
    for (size_t i = 0; i < KD_LEN(all); i++) {
        context *c = context_append(context_new(1, 700), 10 + i, 20);
        c->tokens[700] = i;
        all[i] = request_submit(request_new(c, 4));
    }
    size_t computed = 0;
    for (size_t i = 0; i < KD_LEN(all); i++)
        computed += request_check(all[i]).computed;
    cr_assert_eq(computed, 700 + 20 * KD_LEN(all));
}

Test(reuse, images_are_known_by_their_key) {
    start(&K3);
    context *chat = context_append(context_append_image(context_new(1, 60), 1), 2, 10);
    run(chat, 2);
    context *longer = context_append(context_append_image(context_prefix(chat, 76), 2), 3, 10);
    cr_assert_eq(run(longer, 2).reused, 76);
    cr_assert_eq(run(context_append(context_append_image(context_new(1, 60), 3), 2, 10), 2).reused, 60);
    cr_assert_eq(rig_status().images_encoded, 3);

    request *moved = request_new(context_append_image(context_append_image(context_new(4, 5), 2), 4), 2);
    moved->lazy_pixels = true;
    request_check(request_submit(moved));
    cr_assert_eq(moved->pixel_requests, 1);
    cr_assert_eq(rig_status().images_encoded, 4);
}

ON_EVERY_FIXTURE(reuse, with_room_for_one_sequence_nothing_is_left_over) {
    rig_load(tiny);
    the.model->budget.state_bytes = rig_bytes(1, 128);
    rig_start();
    context *probe = context_new(1, 100);
    run(probe, 8);
    for (size_t i = 0; i < 10; i++)
        warm(context_new(10 + i, 20 + 10 * i));
    cr_assert_gt(run(probe, 8).computed, 1);
    cr_assert_eq(rig_status().state_reserved, 0);
}
