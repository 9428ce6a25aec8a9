/* cleanup.h - scope-bound ownership, so that an early return leaks nothing.
 *     KD_AUTO(shard) *s = shard_new();     shard_free(s) runs when the scope ends
 *     *out = KD_MOVE(s);                   unless the value was handed on
 * Every type's _free accepts NULL and a half-built object. */
#pragma once

#include <stdlib.h>
#include <unistd.h>

#define KD_CLEANUP(function) __attribute__((cleanup(function)))

#define KD_DEFINE_AUTO(type, release)                                                                                  \
    static inline __attribute__((unused)) void type##_auto_free(type **p) { /* NOLINT(bugprone-macro-parentheses) */   \
        if (*p)                                                                                                        \
            release(*p);                                                                                               \
    }
#define KD_AUTO(type) KD_CLEANUP(type##_auto_free) type

#define KD_MOVE(pointer)                                                                                               \
    ({                                                                                                                 \
        __typeof__(pointer) moved_ = (pointer);                                                                        \
        (pointer) = NULL;                                                                                              \
        moved_;                                                                                                        \
    })

static inline void kd_auto_free(void *pointer) {
    free(*(void **)pointer);
}
#define KD_AUTO_FREE KD_CLEANUP(kd_auto_free)

static inline void kd_auto_close(const int *fd) {
    if (*fd >= 0)
        close(*fd);
}
#define KD_AUTO_CLOSE KD_CLEANUP(kd_auto_close)
