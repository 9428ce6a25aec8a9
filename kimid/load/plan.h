/* plan.h - the one memory plan: how a budget is divided, from the sizes of the tensors alone. */
#pragma once

#include <jansson.h>

#include "kimid/load/tensors.h"

typedef struct plan_request {
    size_t memory;
    size_t state_memory, context; /* 0 leaves them to the plan */
    size_t workspace;             /* the back end's */
} plan_request;

/* The weights at one precision, in bytes. */
typedef struct weight_sizes {
    size_t layers[MODEL_MAX_LAYERS], all_layers; /* without routed experts */
    size_t embedding, head, vectors, tower;
    size_t experts, largest_expert;
    size_t expert_count, expert_layers;
    size_t pack;
} weight_sizes;

typedef struct memory_plan {
    model_quant quant;
    weight_sizes weights;
    size_t memory;
    size_t least, resident; /* the budgets to run at all, and with nothing read from the disk */
    size_t daemon;          /* for the program, its vocabulary and its buffers */
    size_t scratch;
    size_t resident_layers; /* the first so many; the others stream */
    size_t window_bytes;    /* for those that stream */
    size_t layer_bytes;     /* for both */
    size_t expert_slots;    /* of the store; 0 when the experts are mapped */
    size_t expert_bytes;
    model_budget budget;
} memory_plan;

/* Of the layers from `first` to `end`, the one that is needed next after `part`. */
static inline size_t plan_next_streamed(size_t part, size_t first, size_t end) {
    return part >= first && part + 1 < end ? part + 1 : first;
}

/* `quant` is not QUANT_AUTO. A budget that is too small gives -ENOMEM, and the least that would do. */
int plan_make(const model_config *config, const tensor_table *table, model_quant quant, const plan_request *request,
              memory_plan *plan, kd_error *err);

/* What `--quant auto` means for this model and budget. */
model_quant plan_choose_quant(const model_config *config, const tensor_table *table, const plan_request *request);

/* The weights that decoding one token reads. */
size_t plan_token_bytes(const memory_plan *plan, const model_config *config);
void plan_write_text(const memory_plan *plan, const model_config *config, kd_buffer *out);
json_t *plan_to_json(const memory_plan *plan, const model_config *config);
