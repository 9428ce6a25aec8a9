/* State on disk: restarts, caps and damage. */
#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <time.h>

#include "tests/engine/rig.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

TestSuite(saved, .fini = rig_free);

static const fixture LINEAR = {"tiny-linear", QUANT_Q8};

static void load_with_disk(const fixture *f, size_t size) {
    rig_load(f);
    the.settings.disk_size = size;
}

typedef void (*file_action)(int folder, const char *name, size_t size);

/* Acts on every `step`th file, and returns the size of all. */
static size_t each_file(file_action action, size_t step) {
    DIR *dir = opendir(scratch_path("states"));
    size_t total = 0, index = 0;
    for (const struct dirent *entry; dir && (entry = readdir(dir));) {
        struct stat status;
        if (!strchr(entry->d_name, '-') || fstatat(dirfd(dir), entry->d_name, &status, 0) < 0)
            continue;
        total += status.st_size;
        if (action && index++ % step == 0)
            action(dirfd(dir), entry->d_name, status.st_size);
    }
    if (dir)
        closedir(dir);
    return total;
}

static size_t bytes_on_disk(void) {
    return each_file(NULL, 1);
}

static void flip_byte(int folder, const char *name, size_t offset) {
    KD_AUTO_CLOSE int fd = openat(folder, name, O_RDWR);
    unsigned char byte;
    cr_assert_eq(pread(fd, &byte, 1, (off_t)offset), 1);
    byte ^= 0x10;
    cr_assert_eq(pwrite(fd, &byte, 1, (off_t)offset), 1);
}

static void damage_body(int folder, const char *name, size_t size) {
    flip_byte(folder, name, size / 2);
}

static void damage_header(int folder, const char *name, size_t size) {
    (void)size;
    flip_byte(folder, name, 70);
}

static void cut_short(int folder, const char *name, size_t size) {
    KD_AUTO_CLOSE int fd = openat(folder, name, O_RDWR);
    cr_assert_eq(ftruncate(fd, (off_t)size / 2), 0);
}

static void delete_file(int folder, const char *name, size_t size) {
    (void)size;
    cr_assert_eq(unlinkat(folder, name, 0), 0);
}

static void await_saving(void) {
    while (rig_status().saving)
        usleep(2000);
}

Test(saved, after_a_restart_every_rollback_costs_what_it_did) {
    load_with_disk(&(fixture){"tiny-k31", QUANT_Q8}, KD_GIB);
    rig_start();
    request *session = request_submit(request_new(context_new(1, 1150), 50));
    request_await(session);
    rig_restart();
    cr_assert_eq(run(context_append(context_prefix(&session->context, 1200), 2, 9), 2).computed, 10);
    cr_assert_eq(run(context_prefix(&session->context, 1150), 2).computed, 1);
    static const size_t cuts[] = {1100, 517, 3};
    for (size_t i = 0; i < KD_LEN(cuts); i++) {
        rig_restart();
        engine_usage usage = run(context_append(context_prefix(&session->context, cuts[i]), 3, 9), 2);
        cr_assert(usage.computed == 9 && usage.replayed < 1024, "at %zu", cuts[i]);
    }
    cr_assert_eq(rig_status().files_dropped, 0);
}

Test(saved, an_image_needs_no_second_pass_after_a_restart) {
    load_with_disk(&(fixture){"tiny-k3", QUANT_Q8}, KD_GIB);
    rig_start();
    run(context_append_image(context_new(1, 20), 1), 0);
    rig_restart();
    run(context_append_image(context_new(2, 30), 1), 0);
    cr_assert_eq(rig_status().images_encoded, 0);
}

Test(saved, another_owner_or_fingerprint_finds_no_files) {
    load_with_disk(&LINEAR, KD_GIB);
    rig_start();
    context *c = context_new(1, 100);
    run(c, 0);
    rig_restart();
    request *other = request_new(c, 0);
    other->task.scope = "key";
    cr_assert_eq(request_check(request_submit(other)).reused, 0);
    rig_stop();
    the.model->fingerprint.bytes[0] ^= 1;
    rig_start();
    cr_assert_eq(run(c, 0).reused, 0);
}

Test(saved, what_was_saved_while_idle_comes_back_after_eviction) {
    load_with_disk(&LINEAR, KD_GIB);
    the.model->budget.state_bytes = rig_bytes(1, 320);
    the.settings.save_delay = 0;
    rig_start();
    for (uint64_t seed = 1; seed <= 6; seed++) {
        warm(context_new(seed, 300));
        await_saving();
    }
    cr_assert_eq(run(context_append(context_new(1, 300), 9, 5), 0).computed, 5);
    cr_assert_gt(rig_status().files_loaded, 0);
}

Test(saved, damaged_files_are_dropped_and_computed_again) {
    load_with_disk(&LINEAR, KD_GIB);
    rig_start();
    static const file_action harms[] = {damage_body, damage_header, cut_short, delete_file};
    for (size_t i = 0; i < 4 * KD_LEN(harms); i++) {
        bool while_running = i / KD_LEN(harms) % 2, all = i / KD_LEN(harms) / 2;
        context *c = context_new(i, 140);
        warm(c);
        rig_stop();
        if (while_running)
            rig_start();
        each_file(harms[i % KD_LEN(harms)], all ? 1 : 3);
        if (!while_running)
            rig_start();
        engine_usage usage = run(context_append(context_prefix(c, 135), 99, 5), 2);
        cr_assert(!all || usage.reused == 0);
        cr_assert_eq(warm(context_append(context_prefix(c, 135), 98, 5)).computed, 5);
        rig_stop();
        each_file(delete_file, 1);
        rig_start();
    }
}

Test(saved, the_size_cap_keeps_the_most_recent) {
    load_with_disk(&LINEAR, KD_GIB);
    rig_start();
    warm(context_new(1, 300));
    rig_stop();
    the.settings.disk_size = bytes_on_disk() * 5 / 2;
    rig_start();
    for (uint64_t seed = 2; seed <= 6; seed++)
        warm(context_new(seed, 300));
    rig_restart();
    cr_assert_leq(bytes_on_disk(), the.settings.disk_size);
    cr_assert_eq(run(context_append(context_new(6, 150), 9, 5), 0).computed, 5);
    cr_assert_eq(run(context_new(1, 300), 0).reused, 0);

    the.settings.disk_size /= 4;
    rig_restart();
    cr_assert_leq(bytes_on_disk(), the.settings.disk_size, "a lowered cap holds at once");
}

Test(saved, the_daily_cap_holds_over_restarts) {
    load_with_disk(&LINEAR, KD_GIB);
    the.settings.disk_daily_writes = rig_bytes(1, 300);
    time_t day = time(NULL) / 86400;
    for (uint64_t seed = 1; seed <= 3; seed++) {
        rig_restart();
        warm(context_new(seed, 300));
    }
    rig_stop();
    cr_assert_gt(bytes_on_disk(), 0);
    cr_assert_leq(bytes_on_disk(), the.settings.disk_daily_writes * (1 + time(NULL) / 86400 - day));
}

Test(saved, a_size_of_zero_writes_nothing) {
    load_with_disk(&LINEAR, 0);
    rig_start();
    run(context_new(1, 100), 0);
    rig_stop();
    cr_assert_neq(access(scratch_path("states"), F_OK), 0);
}

Test(saved, a_folder_that_cannot_be_made_stops_nothing) {
    load_with_disk(&LINEAR, KD_GIB);
    scratch_write("states", "in the way", 10);
    rig_start();
    run(context_new(1, 100), 0);
    cr_assert_eq(run(context_new(1, 100), 0).computed, 1);
}

Test(saved, two_engines_share_a_folder_and_its_cap) {
    load_with_disk(&LINEAR, 0);
    the.settings.disk_size = rig_bytes(8, 300);
    the.settings.save_delay = 0;

    engine *engines[2];
    rig_start();
    engines[0] = the.engine;
    the.model = tiny_model(LINEAR.name, LINEAR.quant, 1);
    rig_start();
    engines[1] = the.engine;
    for (uint64_t seed = 0; seed < 16; seed++) {
        the.engine = engines[seed % 2];
        warm(context_new(seed / 2, 300));
    }
    engine_stop(engines[0]);
    rig_restart();
    cr_assert_leq(bytes_on_disk(), the.settings.disk_size);
    cr_assert_eq(run(context_new(7, 300), 0).computed, 1);
}
