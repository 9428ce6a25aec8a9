/* digest.h - the name of some content: 256 bits of BLAKE2b, from libsodium's crypto_generichash. */
#pragma once

#include <stdint.h>

typedef struct kd_digest {
    uint8_t bytes[32];
} kd_digest;
