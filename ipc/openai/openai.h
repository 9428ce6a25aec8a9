/* openai.h - OpenAI's chat completions and completions, in terms of our protocol. It does no I/O.
 *
 *     body → openai_read → requests, which the caller runs in any order → outcomes → openai_write_response
 *
 * Each prompt gives a `tokenize` if it is echoed, an `eval` if it is scored too, and a `generate` for each choice. */
#pragma once

#include "base/json/json.h"

enum {
    OPENAI_MAX_CHOICES = 1024, /* `n` times the prompts */
    OPENAI_MAX_NESTING = 20,   /* of a field that travels as a value and not as JSON text */
};

typedef enum openai_route { OPENAI_CHAT, OPENAI_COMPLETIONS } openai_route;

/* -ENOTSUP for any path but /v1/chat/completions and /v1/completions. */
int openai_find_route(kd_slice path, openai_route *out, kd_error *err);

typedef struct openai_options {
    openai_route route;
    uint64_t seed;           /* for a body without one */
    bool medium_effort;      /* the model knows it; otherwise it means `high` */
    const kd_json *defaults; /* fields of `generate` for where the body says nothing; may be NULL */
} openai_options;

typedef struct openai_call {
    kd_json *requests; /* an array of objects, each with its `op`; an image is KD_JSON_BYTES */
    openai_route route;
    size_t prompts, choices; /* the latter for each prompt */
    size_t top_logprobs;
    uint64_t seed; /* of the first choice; the next has one more */
    bool echo, generates, logprobs, token_ids, one_tool_call;
    char *images; /* the decoded files */
} openai_call;

/* `body` was parsed into `doc`, and is rewritten. The call borrows both, the parsed text and the defaults.
 * A field that would change the answer and that we lack gives -ENOTSUP; other unknown ones are ignored. Ranges and
 * types that the daemon checks are left to it. Release `out` after a failure too. */
int openai_read(kd_json_doc *doc, kd_json *body, const openai_options *options, openai_call *out, kd_error *err);
void openai_call_release(openai_call *call);

/* What one request gave, named as in its replies. */
typedef struct openai_outcome {
    const kd_json *message;
    const char *finish;
    size_t prompt, reused;
    const uint32_t *tokens;
    size_t token_count;
    const float *logprobs; /* for `eval`, its `data` */
    const uint32_t *top_tokens;
    const float *top_logprobs;
} openai_outcome;

typedef struct openai_source {
    const char *id, *model, *fingerprint;
    int64_t created;
    /* A token's bytes; needed only for `echo` and `logprobs`. */
    kd_slice (*spell)(const void *context, uint32_t token);
    const void *context;
} openai_source;

/* These append JSON. A lack of memory shows in out->failed. */

/* `outcomes` has one for each of the call's requests. */
void openai_write_response(kd_buffer *out, const openai_call *call, const openai_outcome *outcomes,
                           const openai_source *source);
/* The members of an error object, without its braces. Besides the protocol's codes, -EBADMSG stands for text that is
 * not JSON and -EEXIST for a repeated `custom_id`. */
void openai_write_error(kd_buffer *out, const kd_error *failure);
