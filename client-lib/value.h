/* value.h - the tree that holds a request's or a reply's fields. A zeroed value is nil.
 * Functions that build a value take one that is nil, and after a failure leave it fit for value_clear. */
#pragma once

#include "client-lib/buffer.h"

struct kimi_value {
    kimi_value_type type;
    char *key;        /* in a map; owned */
    ipc_value scalar; /* KIMI_BOOL, KIMI_INT, KIMI_NUMBER */
    size_t size;      /* of `data` or `items` */
    char *data;       /* KIMI_TEXT, KIMI_BYTES: owned and followed by a NUL, unless it lies in `buffer` */
    kimi_buffer *buffer;
    atomic_uchar *slot; /* the flag of the ring's slot that `data` occupies */
    kimi_value *items;  /* KIMI_ARRAY, KIMI_MAP */
    size_t capacity;
};

/* Makes it nil. The key stays. */
void value_clear(kimi_value *value);
#define KD_AUTO_VALUE KD_CLEANUP(value_clear) kimi_value

/* Replaces `to`, but for its key, and leaves `from` nil. */
void value_move(kimi_value *to, kimi_value *from);

void value_set_scalar(kimi_value *value, ipc_value scalar);
int value_set_data(kimi_value *value, kimi_value_type type, const void *data, size_t size, kd_error *err);
int value_set_buffer(kimi_value *value, kimi_buffer *buffer, size_t offset, size_t size, kd_error *err);
int value_copy(kimi_value *to, const kimi_value *from, kd_error *err);

/* Adds a nil item to an array (`key` is NULL) or a map. It moves the others. NULL without memory. */
kimi_value *value_append(kimi_value *parent, const char *key, size_t key_size);
/* A map's member, which is added if it is missing. NULL without memory. */
kimi_value *value_member(kimi_value *map, const char *key, size_t key_size);
/* The place that `path` names, made if need be. */
int value_reach(kimi_value *root, const char *path, kimi_value **out, kd_error *err);

int value_from_json(kimi_value *value, const char *json, size_t size, kd_error *err);

static inline bool value_has_items(const kimi_value *value) {
    return value->type == KIMI_ARRAY || value->type == KIMI_MAP;
}

static inline ipc_value scalar_bool(bool value) {
    return (ipc_value){MSGPACK_OBJECT_BOOLEAN, {.boolean = value}};
}

static inline ipc_value scalar_int(int64_t value) {
    return (ipc_value){value < 0 ? MSGPACK_OBJECT_NEGATIVE_INTEGER : MSGPACK_OBJECT_POSITIVE_INTEGER, {.i64 = value}};
}

static inline ipc_value scalar_uint(uint64_t value) {
    return (ipc_value){MSGPACK_OBJECT_POSITIVE_INTEGER, {.u64 = value}};
}

static inline ipc_value scalar_number(double value) {
    return (ipc_value){MSGPACK_OBJECT_FLOAT64, {.f64 = value}};
}
