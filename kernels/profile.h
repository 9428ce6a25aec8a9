/* profile.h - a back end that times each operation of another. It waits for every one, which slows a GPU down. */
#pragma once

#include "kernels/kernels.h"

/* On success the result owns `inner`, and kn_close releases both. */
int kn_profile_open(kn_backend *inner, kn_backend **out, kd_error *err);

typedef struct kn_profile_entry {
    const char *operation;
    uint64_t calls, nanoseconds;
    uint64_t weight_bytes; /* of the matrices that it was given */
} kn_profile_entry;

/* The totals so far, from any thread. False past the last operation. */
bool kn_profile_read(kn_backend *profile, size_t index, kn_profile_entry *out);
