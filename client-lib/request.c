#include "client-lib/request.h"

#include <string.h>

kimi_request *kimi_request_new(const char *op) {
    kimi_request *request = calloc(1, sizeof *request);
    if (request)
        request->fields.type = KIMI_MAP;
    kimi_set_text(request, "op", op);
    return request;
}

void kimi_request_free(kimi_request *request) {
    if (request)
        value_clear(&request->fields);
    free(request);
}

void kimi_request_set_deadline(kimi_request *request, uint64_t milliseconds) {
    if (request)
        request->deadline_ms = milliseconds;
}

void kimi_request_set_context(kimi_request *request, void *context) {
    if (request)
        request->context = context;
}

/* Setters */

static bool is_sound(const kimi_request *request) {
    return request && request->failure.code == 0;
}

/* The emptied field at `path`; NULL once anything has failed. */
static kimi_value *place(kimi_request *request, const char *path) {
    if (is_sound(request) && !*path)
        kd_error_set(&request->failure, -EINVAL, "only kimi_set_json takes the empty path");
    kimi_value *value;
    if (!is_sound(request) || value_reach(&request->fields, path, &value, &request->failure) < 0)
        return NULL;
    value_clear(value);
    return value;
}

static void set_scalar(kimi_request *request, const char *path, ipc_value scalar) {
    kimi_value *value = place(request, path);
    if (value)
        value_set_scalar(value, scalar);
}

static void set_data(kimi_request *request, const char *path, kimi_value_type type, const void *data, size_t size) {
    kimi_value *value = place(request, path);
    if (value)
        value_set_data(value, type, data, size, &request->failure);
}

void kimi_set_bool(kimi_request *request, const char *path, bool value) {
    set_scalar(request, path, scalar_bool(value));
}

void kimi_set_int(kimi_request *request, const char *path, int64_t value) {
    set_scalar(request, path, scalar_int(value));
}

void kimi_set_uint(kimi_request *request, const char *path, uint64_t value) {
    set_scalar(request, path, scalar_uint(value));
}

void kimi_set_number(kimi_request *request, const char *path, double value) {
    set_scalar(request, path, scalar_number(value));
}

void kimi_set_text(kimi_request *request, const char *path, const char *text) {
    if (text)
        set_data(request, path, KIMI_TEXT, text, strlen(text));
    else
        place(request, path);
}

void kimi_set_sized_text(kimi_request *request, const char *path, const char *text, size_t size) {
    set_data(request, path, KIMI_TEXT, text, size);
}

void kimi_set_bytes(kimi_request *request, const char *path, const void *bytes, size_t size) {
    set_data(request, path, KIMI_BYTES, bytes, size);
}

void kimi_set_tokens(kimi_request *request, const char *path, const uint32_t *ids, size_t count) {
    set_data(request, path, KIMI_BYTES, ids, kd_mul_capped(count, sizeof *ids));
}

void kimi_set_value(kimi_request *request, const char *path, const kimi_value *value) {
    kimi_value *field = place(request, path);
    if (field && value)
        value_copy(field, value, &request->failure);
}

void kimi_set_buffer(kimi_request *request, const char *path, kimi_buffer *buffer, size_t offset, size_t size) {
    kimi_value *value = place(request, path);
    if (value)
        value_set_buffer(value, buffer, offset, size, &request->failure);
}

static int merge_fields(kimi_value *fields, kimi_value *from, kd_error *err) {
    enum { MOST_FIELDS = 256 }; /* each is looked up among the others */
    if (from->type != KIMI_MAP || from->size > MOST_FIELDS)
        return kd_fail(err, -EINVAL, "a request must be a JSON object of at most %d fields", MOST_FIELDS);
    for (size_t i = 0; i < from->size; i++) {
        kimi_value *field = value_member(fields, from->items[i].key, strlen(from->items[i].key));
        if (!field)
            return kd_no_memory(err);
        value_move(field, &from->items[i]);
    }
    return 0;
}

void kimi_set_json(kimi_request *request, const char *path, const char *json, size_t size) {
    KD_AUTO_VALUE parsed = {0};
    if (!is_sound(request) || value_from_json(&parsed, json, size, &request->failure) < 0)
        return;
    kimi_value *field;
    if (!*path)
        merge_fields(&request->fields, &parsed, &request->failure);
    else if ((field = place(request, path)))
        value_move(field, &parsed);
}

/* Messages */

#define CONTENT "messages[-1].content"
#define LAST_PART CONTENT "[-1]"

void kimi_add_message(kimi_request *request, const char *role, const char *text) {
    kimi_set_text(request, "messages[].role", role);
    kimi_set_text(request, CONTENT, text);
}

/* A content that is plain text first becomes a list of one part. */
static void add_part(kimi_request *request, const char *type) {
    if (is_sound(request) && !kimi_value_get(&request->fields, "messages[-1]"))
        kd_error_set(&request->failure, -EINVAL, "a part needs a message: call kimi_add_message first");
    kimi_value *content;
    if (!is_sound(request) || value_reach(&request->fields, CONTENT, &content, &request->failure) < 0)
        return;
    if (content->type == KIMI_TEXT) {
        KD_AUTO_VALUE text = {0};
        value_move(&text, content);
        kimi_add_text(request, text.data, text.size);
    }
    kimi_set_text(request, CONTENT "[].type", type);
}

void kimi_add_text(kimi_request *request, const char *text, size_t size) {
    add_part(request, "text");
    kimi_set_sized_text(request, LAST_PART ".text", text, size);
}

void kimi_add_image(kimi_request *request, const void *file, size_t size) {
    add_part(request, "image");
    kimi_set_bytes(request, LAST_PART ".data", file, size);
}

void kimi_add_frame(kimi_request *request, kimi_buffer *buffer, size_t offset, uint32_t width, uint32_t height) {
    add_part(request, "image");
    kimi_set_buffer(request, LAST_PART ".data", buffer, offset, kd_mul_capped((size_t)width * height, 3));
    kimi_set_uint(request, LAST_PART ".width", width);
    kimi_set_uint(request, LAST_PART ".height", height);
}

/* The frame */

typedef struct encoder {
    ipc_writer *w;
    sharing *shared;
    buffer_holds *holds;
} encoder;

static int write_value(const encoder *e, const kimi_value *value, bool is_for_bytes, kd_error *err) {
    const char *key = value->key;
    ipc_shm_reference reference;
    if (key)
        is_for_bytes = ipc_takes_references(&(ipc_value){MSGPACK_OBJECT_STR, {.str = {strlen(key), key}}});
    if (value_has_items(value)) {
        if (e->w->depth == IPC_MAX_DEPTH)
            return kd_fail(err, -E2BIG, "a request may nest %d deep", IPC_MAX_DEPTH);
        (value->type == KIMI_MAP ? ipc_begin_map : ipc_begin_array)(e->w, key);
        for (size_t i = 0; i < value->size; i++)
            KD_TRY(write_value(e, &value->items[i], is_for_bytes, err));
        ipc_end(e->w);
    } else if (value->type == KIMI_TEXT)
        ipc_put_text(e->w, key, value->data, value->size);
    else if (value->type != KIMI_BYTES)
        ipc_put_value(e->w, key, &value->scalar);
    else if (is_for_bytes && sharing_offer(e->shared, value, e->holds, &reference))
        ipc_put_reference(e->w, key, reference);
    else
        ipc_put_bin(e->w, key, value->data, value->size);
    return 0;
}

static bool has_text(const kimi_request *request, const char *path, const char *text) {
    const char *found = kimi_value_text(kimi_value_get(&request->fields, path), NULL);
    return found && strcmp(found, text) == 0;
}

/* A score is one number a row; every other output of `eval` is a whole vector. */
static bool wants_ring(const kimi_request *request) {
    return has_text(request, "op", "eval") && !has_text(request, "output", "scores");
}

int request_write(const kimi_request *request, uint64_t id, sharing *shared, buffer_holds *holds, ipc_writer *w,
                  kd_error *err) {
    ipc_begin_map(w, NULL);
    ipc_put_uint(w, "id", id);
    uint64_t ring = wants_ring(request) ? sharing_ring(shared) : 0;
    if (ring)
        ipc_put_uint(w, "ring", ring);
    for (size_t i = 0; i < request->fields.size; i++)
        if (strcmp(request->fields.items[i].key, "id") != 0)
            KD_TRY(write_value(&(encoder){w, shared, holds}, &request->fields.items[i], false, err));
    return ipc_finish(w, err);
}
