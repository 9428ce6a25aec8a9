#include "tests/support/scratch.h"

#include <criterion/criterion.h>
#include <ftw.h>
#include <stdio.h>

#include "base/files.h"

static char folder[32];
static kd_buffer paths; /* of char * */

const char *scratch_folder(void) {
    if (!folder[0]) {
        snprintf(folder, sizeof folder, "/tmp/kimid-test-XXXXXX");
        cr_assert_not_null(mkdtemp(folder));
    }
    return folder;
}

const char *scratch_path(const char *name) {
    char *path = kd_join_path(scratch_folder(), name);
    kd_buffer_append(&paths, &path, sizeof path);
    cr_assert(path && !paths.failed);
    return path;
}

const char *scratch_write(const char *name, const void *bytes, size_t size) {
    const char *path = scratch_path(name);
    FILE *file = fopen(path, "wb");
    cr_assert_not_null(file, "%s", path);
    cr_assert_eq(fwrite(bytes, 1, size, file), size);
    cr_assert_eq(fclose(file), 0);
    return path;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

void scratch_remove(void) {
    if (folder[0])
        nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    folder[0] = '\0';
    for (size_t i = 0; i < paths.size / sizeof(char *); i++)
        free(((char **)paths.data)[i]);
    kd_buffer_release(&paths);
}
