#pragma once

#include "ipc/openai/openai.h"

/* Rewrites OpenAI's messages in place as ours. Their images are decoded into call->images. */
int openai_rewrite_messages(kd_json_doc *doc, kd_json *messages, openai_call *call, kd_error *err);

/* kd_json_get, for a tree that is ours to change. */
static inline kd_json *openai_member(kd_json *object, const char *key) {
    return (kd_json *)kd_json_get(object, key);
}
