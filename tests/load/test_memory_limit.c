#include <criterion/criterion.h>

#include "base/files.h"
#include "base/host/memory.h"
#include "base/numbers.h"
#include "tests/support/scratch.h"

TestSuite(memory_limit, .fini = scratch_remove);

static void put(const char *folder, const char *name, const char *text) {
    cr_assert_eq(kd_make_folders(scratch_path(folder), NULL), 0);
    KD_AUTO_FREE char *path = kd_join_path(folder, name);
    scratch_write(path, text, strlen(text));
}

Test(memory_limit, is_the_least_up_the_unified_tree) {
    put("proc/self", "cgroup", "0::/system.slice/kimid.service\n");
    put("proc/self", "mountinfo",
        "25 1 8:1 / / rw - ext4 /dev/a rw\n30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 x rw\n");
    put("sys/fs/cgroup/system.slice/kimid.service", "memory.max", "max\n");
    kd_memory memory = kd_memory_find(scratch_folder());
    cr_expect(memory.cgroup == SIZE_MAX && kd_memory_default_budget(memory) == memory.machine / 4 * 3);
    put("sys/fs/cgroup/system.slice/kimid.service", "memory.max", "300000000\n");
    put("sys/fs/cgroup/system.slice", "memory.high", "200000000\n");
    put("sys/fs/cgroup/user.slice", "memory.max", "100000000\n");
    cr_expect_eq(kd_memory_default_budget(kd_memory_find(scratch_folder())), 180000000);
}

Test(memory_limit, is_found_in_a_container_on_version_1) {
    put("proc/self", "cgroup", "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc/inner\n0::/\n");
    put("proc/self", "mountinfo", "40 36 0:36 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n");
    put("sys/fs/cgroup/memory", "memory.limit_in_bytes", "9223372036854771712\n");
    cr_expect_eq(kd_memory_find(scratch_folder()).cgroup, SIZE_MAX);
    put("sys/fs/cgroup/memory/inner", "memory.limit_in_bytes", "268435456\n");
    cr_expect_eq(kd_memory_find(scratch_folder()).cgroup, 256 * KD_MIB);
}
