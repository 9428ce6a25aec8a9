/* stops.h - finds stop strings in a stream, at a fixed cost for each byte and string (Knuth-Morris-Pratt). */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "base/slice.h"

/* Zeroed, it has no strings. */
typedef struct stop_set {
    struct stop_string *strings;
    size_t count;
} stop_set;

int stops_init(stop_set *set, const kd_slice *strings, size_t count, kd_error *err);
void stops_release(stop_set *set);

/* Returns the index of the longest string that this byte completes, after which the set is spent, or -1. */
int stops_feed(stop_set *set, char byte);
/* How many of the last bytes belong to a string, or may yet. */
size_t stops_held(const stop_set *set);
/* Forgets the bytes so far. */
void stops_reset(stop_set *set);
