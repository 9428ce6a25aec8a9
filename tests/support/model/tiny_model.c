#include "tests/support/tiny_model.h"

#include <criterion/criterion.h>

#include "base/files.h"
#include "tests/support/scratch.h"

typedef struct loaded {
    loader *loader;
    char *folder;
    struct loaded *next;
} loaded;

static loaded *all;

loader *tiny_loader(load_settings settings) {
    loaded *entry = malloc(sizeof *entry);
    cr_assert_not_null(entry);
    *entry = (loaded){.folder = kd_join_path(settings.model[0] == '/' ? "" : FIXTURES, settings.model), .next = all};
    all = entry;
    settings.model = entry->folder;
    settings.cache_dir = settings.cache_dir ?: scratch_folder();
    kd_error err = {0};
    cr_assert_eq(loader_open(&settings, &entry->loader, &err), 0, "%s", err.message);
    cr_assert_eq(loader_load(entry->loader, &err), 0, "%s", err.message);
    return entry->loader;
}

model *tiny_model(const char *name, model_quant quant, size_t threads) {
    return loader_model(tiny_loader((load_settings){.model = name, .quant = quant, .threads = threads}));
}

void tiny_models_free(void) {
    for (loaded *next; all; all = next) {
        next = all->next;
        loader_free(all->loader);
        free(all->folder);
        free(all);
    }
    scratch_remove();
}
