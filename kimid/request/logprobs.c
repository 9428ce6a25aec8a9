#include "kimid/request/logprobs.h"

#include "kimid/request/fields.h"

void logprobs_add(logprobs *l, const float *logits, uint32_t token) {
    float total = logits_log_total(logits, l->vocabulary), own = logits[token] - total;
    kd_buffer_append(&l->own, &own, sizeof own);
    token_score top[MAX_TOP_LOGPROBS];
    if (l->top > 0)
        logits_top(logits, l->vocabulary, l->top, top);
    for (size_t i = 0; i < l->top; i++) {
        top[i].value -= total;
        kd_buffer_append(&l->top_tokens, &top[i].id, sizeof top[i].id);
        kd_buffer_append(&l->top_values, &top[i].value, sizeof top[i].value);
    }
}

static void put_from(ipc_writer *w, const char *key, const kd_buffer *values, size_t first) {
    size_t offset = first * sizeof(float);
    if (values->failed)
        w->bytes.failed = true;
    else
        ipc_put_bin(w, key, kd_buffer_text(values) + offset, values->size - offset);
}

void logprobs_put_top(const logprobs *l, ipc_writer *w, size_t first) {
    if (l->top == 0)
        return;
    put_from(w, "top_tokens", &l->top_tokens, first * l->top);
    put_from(w, "top_logprobs", &l->top_values, first * l->top);
}

void logprobs_put(const logprobs *l, ipc_writer *w, size_t first) {
    put_from(w, "logprobs", &l->own, first);
    logprobs_put_top(l, w, first);
}

void logprobs_release(logprobs *l) {
    kd_buffer_release(&l->own);
    kd_buffer_release(&l->top_tokens);
    kd_buffer_release(&l->top_values);
}
