#include "weights-cache/checkpoint.h"

#include <jansson.h>
#include <sodium.h>

#include "base/files.h"
#include "weights-cache/parallel.h"

#define INDEX_NAME "model.safetensors.index.json"
#define SINGLE_NAME "model.safetensors"
#define MAX_INDEX_BYTES (256 * KD_MIB)
enum { MAX_SHARDS = 4096, MAX_PARSING_THREADS = 8 };

/* Makes the index's shards the keys of `names`. The shards' own headers say which tensors they hold. */
static int read_index(const char *path, json_t *names, kd_error *err) {
    KD_AUTO_BUFFER text = {0};
    KD_TRY(kd_read_text_file(path, MAX_INDEX_BYTES, &text, err));
    json_error_t syntax;
    json_auto_t *index = json_loadb(text.data, text.size, 0, &syntax);
    if (!index && strstr(text.data, "git-lfs"))
        return kd_fail(err, -EBADMSG, "%s is a Git LFS pointer, not the index: run `git lfs pull` there", path);
    if (!index)
        return kd_fail(err, -EBADMSG, "%s is not valid JSON: line %d: %s", path, syntax.line, syntax.text);
    const char *tensor;
    json_t *shard;
    json_object_foreach (json_object_get(index, "weight_map"), tensor, shard) {
        const char *name = json_string_value(shard);
        if (!name || strchr(name, '/'))
            return kd_fail(err, -EBADMSG, "%s: tensor %.200s: expected the name of a file beside it", path, tensor);
        if (json_object_set_new(names, name, json_null()) < 0)
            return kd_no_memory(err);
    }
    if (json_object_size(names) == 0 || json_object_size(names) > MAX_SHARDS)
        return kd_fail(err, -EBADMSG, "%s: expected a weight_map of 1 to %d shards, found %zu", path, MAX_SHARDS,
                       json_object_size(names));
    return 0;
}

static int list_shards(wc_checkpoint *c, const char *folder, json_t *names, kd_error *err) {
    if (!(c->listing = kd_join_path(folder, INDEX_NAME)))
        return kd_no_memory(err);
    int r = read_index(c->listing, names, err);
    if (r != -ENOENT)
        return r;
    free(c->listing);
    if (!(c->listing = kd_join_path(folder, SINGLE_NAME)) || json_object_set_new(names, SINGLE_NAME, json_null()) < 0)
        return kd_no_memory(err);
    if (access(c->listing, F_OK) < 0)
        return kd_fail(err, -ENOENT, "%s: expected " INDEX_NAME " or " SINGLE_NAME ", found neither", folder);
    return 0;
}

typedef struct opening {
    const char *folder;
    const char *names[MAX_SHARDS];
    bool direct;
    wc_shard *shards;
} opening;

static int open_shard(void *job, size_t shard, kd_error *err) {
    const opening *o = job;
    KD_AUTO_FREE char *path = kd_join_path(o->folder, o->names[shard]);
    return path ? wc_shard_open(path, o->direct, &o->shards[shard], err) : kd_no_memory(err);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static int open_shards(wc_checkpoint *c, const char *folder, bool direct, size_t threads, kd_error *err) {
    json_auto_t *names = json_object();
    KD_TRY(list_shards(c, folder, names, err));
    if (!(c->shards = calloc(json_object_size(names), sizeof *c->shards)))
        return kd_no_memory(err);
    opening job = {.folder = folder, .direct = direct, .shards = c->shards};
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at))
        job.names[c->shard_count++] = json_object_iter_key(at);
    qsort(job.names, c->shard_count, sizeof *job.names, compare_names);
    return wc_parallel(kd_min(threads, MAX_PARSING_THREADS), c->shard_count, open_shard, &job, err);
}

static int add_names(wc_checkpoint *c, wc_shard *shard, kd_error *err) {
    for (wc_tensor *t = shard->tensors, *twin; t < shard->tensors + shard->tensor_count; t++) {
        HASH_FIND_STR(c->by_name, t->name, twin);
        if (twin)
            return kd_fail(err, -EBADMSG, "tensor %.200s is in both %s and %s", t->name, twin->bytes.file->path,
                           shard->file.path);
        HASH_ADD_KEYPTR(hh, c->by_name, t->name, strlen(t->name), t);
        if (!t->hh.tbl)
            return kd_no_memory(err);
    }
    return 0;
}

/* Makes `digest` cover these bytes as well. */
static void fold(kd_digest *digest, const void *bytes, size_t size) {
    kd_digest before = *digest;
    crypto_generichash(digest->bytes, sizeof *digest, bytes, size, before.bytes, sizeof before);
}

int wc_checkpoint_open(const char *folder, bool direct, size_t threads, wc_checkpoint **out, kd_error *err) {
    KD_AUTO(wc_checkpoint) *c = calloc(1, sizeof *c);
    if (!c)
        return kd_no_memory(err);
    if (sodium_init() < 0)
        return kd_fail(err, -EIO, "libsodium cannot start");
    KD_TRY(open_shards(c, folder, direct, threads, err));
    for (wc_shard *shard = c->shards; shard < c->shards + c->shard_count; shard++) {
        KD_TRY(add_names(c, shard, err));
        KD_AUTO_FREE char *real = realpath(shard->file.path, NULL);
        if (!real)
            return kd_fail_errno(err, "%s", shard->file.path);
        fold(&c->place, real, strlen(real));
        fold(&c->identity, &shard->identity, sizeof shard->identity);
    }
    *out = KD_MOVE(c);
    return 0;
}

const wc_tensor *wc_checkpoint_take(wc_checkpoint *checkpoint, const char *name) {
    wc_tensor *tensor;
    HASH_FIND_STR(checkpoint->by_name, name, tensor);
    if (tensor)
        tensor->taken = true;
    return tensor;
}

void wc_checkpoint_drop_tensors(wc_checkpoint *checkpoint) {
    HASH_CLEAR(hh, checkpoint->by_name);
    for (size_t i = 0; i < checkpoint->shard_count; i++)
        wc_shard_drop_tensors(&checkpoint->shards[i]);
}

void wc_checkpoint_free(wc_checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    HASH_CLEAR(hh, checkpoint->by_name);
    for (size_t i = 0; i < checkpoint->shard_count; i++)
        wc_shard_close(&checkpoint->shards[i]);
    free(checkpoint->shards);
    free(checkpoint->listing);
    free(checkpoint);
}
