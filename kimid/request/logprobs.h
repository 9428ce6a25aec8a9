/* logprobs.h - the log-probabilities of a run of tokens, and of the likeliest ones at their positions. */
#pragma once

#include "ipc/writer.h"

/* Zeroed but for the sizes, it is empty. A lack of memory shows in the writer that it is put to. */
typedef struct logprobs {
    size_t vocabulary, top;
    kd_buffer own, top_tokens, top_values;
} logprobs;

void logprobs_add(logprobs *l, const float *logits, uint32_t token);
/* Puts `top_tokens` and `top_logprobs`, if any are kept, from the `first` token on. */
void logprobs_put_top(const logprobs *l, ipc_writer *w, size_t first);
/* Those, and `logprobs`. */
void logprobs_put(const logprobs *l, ipc_writer *w, size_t first);
/* Leaves it empty. */
void logprobs_release(logprobs *l);
