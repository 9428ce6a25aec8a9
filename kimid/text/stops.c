#include "kimid/text/stops.h"

#include "base/numbers.h"
#include "base/utf8.h"
#include "kimid/text/reply.h"

typedef struct stop_string {
    size_t size, matched;
    char text[REPLY_MAX_STOP_SIZE];
    uint16_t fallback[REPLY_MAX_STOP_SIZE]; /* [n]: the longest shorter match that ends where one of n bytes does */
} stop_string;

static size_t advance(const stop_string *s, size_t matched, char byte) {
    while (matched && s->text[matched] != byte)
        matched = s->fallback[matched];
    return matched + (s->text[matched] == byte);
}

static int prepare(stop_string *s, kd_slice text, kd_error *err) {
    if (!text.size || !kd_utf8_is_valid(text))
        return kd_fail(err, -EINVAL, "stop: expected UTF-8 strings that are not empty");
    if (text.size > REPLY_MAX_STOP_SIZE)
        return kd_fail(err, -E2BIG, "stop: a string has %zu bytes, and the limit is %d", text.size,
                       REPLY_MAX_STOP_SIZE);
    s->size = text.size;
    memcpy(s->text, text.data, text.size);
    for (size_t n = 2; n < text.size; n++)
        s->fallback[n] = (uint16_t)advance(s, s->fallback[n - 1], s->text[n - 1]);
    return 0;
}

int stops_init(stop_set *set, const kd_slice *strings, size_t count, kd_error *err) {
    if (count > REPLY_MAX_STOPS)
        return kd_fail(err, -E2BIG, "stop: there are %zu strings, and the limit is %d", count, REPLY_MAX_STOPS);
    if (!count)
        return 0;
    *set = (stop_set){.strings = calloc(count, sizeof *set->strings)};
    if (!set->strings)
        return kd_no_memory(err);
    for (; set->count < count; set->count++)
        KD_TRY(prepare(&set->strings[set->count], strings[set->count], err));
    return 0;
}

void stops_release(stop_set *set) {
    free(set->strings);
    *set = (stop_set){0};
}

int stops_feed(stop_set *set, char byte) {
    int found = -1;
    for (size_t i = 0; i < set->count; i++) {
        stop_string *s = &set->strings[i];
        s->matched = advance(s, s->matched, byte);
        if (s->matched == s->size && (found < 0 || s->size > set->strings[found].size))
            found = (int)i;
    }
    if (found >= 0) {
        stops_reset(set);
        set->strings[found].matched = set->strings[found].size;
    }
    return found;
}

size_t stops_held(const stop_set *set) {
    size_t held = 0;
    for (size_t i = 0; i < set->count; i++)
        held = kd_max(held, set->strings[i].matched);
    return held;
}

void stops_reset(stop_set *set) {
    for (size_t i = 0; i < set->count; i++)
        set->strings[i].matched = 0;
}
