/* local_experts.h - the routed experts of this process: mapped, or read into the store as they are chosen. */
#pragma once

#include "kimid/load/storage.h"

typedef struct local_experts {
    model_experts interface;
    storage *storage;
    kn_backend *backend;
    struct expert_step *idle_steps; /* kept, so that decoding allocates nothing */
    atomic_size_t hits, misses;     /* experts that a step found in memory, and had to read */
} local_experts;

void local_experts_init(local_experts *experts, storage *s, kn_backend *backend);
void local_experts_release(local_experts *experts);
