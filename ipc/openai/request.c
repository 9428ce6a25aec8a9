/* request.c - from a body to our requests. */
#include <inttypes.h>

#include "base/numbers.h"
#include "ipc/openai/messages.h"

enum { COMPLETION_TOKENS = 16 /* OpenAI's default for that route */, MAX_TOP_LOGPROBS = 20 };

/* What means the same on both sides. Some are ours, or other local servers', and not OpenAI's. */
static const char *const SAMPLING_FIELDS[] = {"temperature",       "top_p", "min_p",      "presence_penalty",
                                              "frequency_penalty", "stop",  "ignore_eos", NULL};
static const char *const CHAT_FIELDS[] = {"messages",         "tool_choice", "thinking_budget", "add_generation_prompt",
                                          "max_image_tokens", NULL};
static const char *const JSON_TEXT_FIELDS[] = {"tools", "response_format", NULL};

/* What we lack, each with the value that asks for nothing, as kd_json_write spells it. */
static const struct {
    const char *name, *neutral;
} LACKING[] = {
    {"audio", "{}"},
    {"modalities", "[\"text\"]"},
    {"functions", "[]"},
    {"function_call", "\"none\""},
    {"web_search_options", "null"},
    {"verbosity", "\"medium\""},
    {"suffix", "\"\""},
    {"best_of", "1"},
    {"repetition_penalty", "1"},
    {"repeat_penalty", "1"},
    {"typical_p", "1"},
    {"min_tokens", "0"},
    {"use_beam_search", "false"},
    {"continue_final_message", "false"},
    {"include_stop_str_in_output", "false"},
    {"stop_token_ids", "[]"},
    {"bad_words", "[]"},
    {"allowed_token_ids", "null"},
    {"truncate_prompt_tokens", "null"},
    {"chat_template", "null"},
    {"grammar", "\"\""},
    {"guided_json", "null"},
    {"guided_regex", "null"},
    {"guided_choice", "null"},
    {"guided_grammar", "null"},
    {"structured_outputs", "null"},
};

static const struct {
    const char *theirs, *ours;
} EFFORTS[] = {{"none", NULL},   {"minimal", "low"}, {"low", "low"}, {"medium", "medium"},
               {"high", "high"}, {"xhigh", "max"},   {"max", "max"}};

typedef struct reader {
    kd_json_doc *doc;
    kd_json *body;
    const openai_options *options;
    openai_call *call;
    kd_json *shared; /* the fields of every `generate` */
} reader;

int openai_find_route(kd_slice path, openai_route *out, kd_error *err) {
    if (kd_slice_is(path, "/v1/chat/completions"))
        *out = OPENAI_CHAT;
    else if (kd_slice_is(path, "/v1/completions"))
        *out = OPENAI_COMPLETIONS;
    else
        return kd_fail(err, -ENOTSUP, "`url` must be /v1/chat/completions or /v1/completions, not %.*s",
                       (int)kd_min(path.size, 100), path.data);
    return 0;
}

/* Trees */

/* A value has one parent, but its copy can share its children, since nothing changes them any more. */
static void put_copy(reader *r, kd_json *object, const char *key, const kd_json *value) {
    kd_json *copy = value ? kd_json_new(r->doc, KD_JSON_NULL) : NULL;
    if (!copy)
        return;
    *copy = *value;
    copy->next = NULL;
    kd_json_put(r->doc, object, kd_slice_of(key), copy);
}

static void put_text(reader *r, kd_json *object, const char *key, kd_slice text) {
    kd_json_put(r->doc, object, kd_slice_of(key), kd_json_new_string(r->doc, text));
}

static void put_count(reader *r, kd_json *object, const char *key, uint64_t count) {
    kd_json_put(r->doc, object, kd_slice_of(key), kd_json_new_uint(r->doc, count));
}

static void put_switch(reader *r, kd_json *object, const char *key, bool on) {
    kd_json_put(r->doc, object, kd_slice_of(key), kd_json_new_bool(r->doc, on));
}

static size_t nesting_of(const kd_json *value) {
    size_t deepest = 0;
    KD_JSON_EACH (child, value)
        deepest = kd_max(deepest, nesting_of(child));
    return deepest + 1;
}

static int check_nesting(const char *name, const kd_json *value, kd_error *err) {
    if (nesting_of(value) <= OPENAI_MAX_NESTING)
        return 0;
    return kd_fail(err, -E2BIG, "`%s` is nested more than %d deep", name, OPENAI_MAX_NESTING);
}

static int pass_on(reader *r, const char *const *names, kd_error *err) {
    for (; *names; names++) {
        const kd_json *value = kd_json_get(r->body, *names);
        KD_TRY(check_nesting(*names, value, err));
        put_copy(r, r->shared, *names, value);
    }
    return 0;
}

/* Scalars. An absent one leaves *out alone. */

static int get_switch(const kd_json *object, const char *name, bool *out, kd_error *err) {
    const kd_json *value = kd_json_get(object, name);
    if (value && value->kind != KD_JSON_BOOL)
        return kd_fail(err, -EINVAL, "`%s` must be true or false, not %s", name, kd_json_describe(value));
    *out = value ? kd_json_is_true(value) : *out;
    return 0;
}

/* Data frames write 64 as 64.0, once a column has a gap. */
static int get_integer(const kd_json *object, const char *name, long double least, long double most, long double *out,
                       kd_error *err) {
    const kd_json *value = kd_json_get(object, name);
    if (!value)
        return 0;
    bool is_number = value->kind == KD_JSON_NUMBER;
    long double number = is_number ? strtold(value->text.data, NULL) : 0, size = number < 0 ? -number : number;
    if (!is_number || number < least || number > most || size != (long double)(uint64_t)size)
        return kd_fail(err, -EINVAL, "`%s` must be a whole number from %.0Lf to %.0Lf, not %.40s", name, least, most,
                       is_number ? value->text.data : kd_json_describe(value));
    *out = number;
    return 0;
}

/* Fields */

static bool is_neutral(const kd_json *value, const char *neutral) {
    if (value->kind == KD_JSON_NUMBER)
        return isdigit((unsigned char)*neutral) && strtod(value->text.data, NULL) == strtod(neutral, NULL);
    KD_AUTO_BUFFER text = {0};
    kd_json_write(&text, value, KD_JSON_COMPACT);
    return kd_slice_is(kd_buffer_slice(&text), neutral);
}

static int refuse_lacking(const reader *r, kd_error *err) {
    for (size_t i = 0; i < KD_LEN(LACKING); i++) {
        const kd_json *value = kd_json_get(r->body, LACKING[i].name);
        if (value && !is_neutral(value, LACKING[i].neutral))
            return kd_fail(err, -ENOTSUP, "`%s` is not supported", LACKING[i].name);
    }
    return 0;
}

static int read_biases(reader *r, kd_error *err) {
    const kd_json *biases = kd_json_get(r->body, "logit_bias");
    if (!biases)
        return 0;
    if (biases->kind != KD_JSON_OBJECT)
        return kd_fail(err, -EINVAL, "`logit_bias` must be an object, not %s", kd_json_describe(biases));
    kd_json *pairs = kd_json_put(r->doc, r->shared, kd_slice_of("logit_bias"), kd_json_new(r->doc, KD_JSON_ARRAY));
    KD_JSON_EACH (bias, biases) {
        char *end;
        uint64_t id = strtoull(bias->key.data, &end, 10);
        if (!isdigit((unsigned char)*bias->key.data) || *end || bias->kind != KD_JSON_NUMBER)
            return kd_fail(err, -EINVAL, "`logit_bias` must map token ids to numbers");
        kd_json *pair = kd_json_append(pairs, kd_json_new(r->doc, KD_JSON_ARRAY));
        kd_json_append(pair, kd_json_new_uint(r->doc, id));
        kd_json_append(pair, kd_json_new_double(r->doc, strtod(bias->text.data, NULL)));
    }
    return 0;
}

static int read_sampling(reader *r, kd_error *err) {
    openai_call *call = r->call;
    long double choices = 1, seed = r->options->seed, top_k = 0;
    long double max_tokens = call->route == OPENAI_COMPLETIONS ? COMPLETION_TOKENS : -1;
    KD_TRY(get_integer(r->body, "n", 1, OPENAI_MAX_CHOICES, &choices, err));
    KD_TRY(get_integer(r->body, "seed", INT64_MIN, UINT64_MAX, &seed, err));
    KD_TRY(get_integer(r->body, "top_k", -1, INT32_MAX, &top_k, err));
    KD_TRY(get_integer(r->body, "max_tokens", 0, INT64_MAX, &max_tokens, err));
    KD_TRY(get_integer(r->body, "max_completion_tokens", 0, INT64_MAX, &max_tokens, err));
    call->choices = (size_t)choices;
    call->seed = seed < 0 ? (uint64_t)(int64_t)seed : (uint64_t)seed;
    call->generates = max_tokens != 0 || !call->echo;
    if (top_k > 0)
        put_count(r, r->shared, "top_k", (uint64_t)top_k);
    if (max_tokens >= 0)
        put_count(r, r->shared, "max_tokens", (uint64_t)max_tokens);
    KD_TRY(read_biases(r, err));
    return pass_on(r, SAMPLING_FIELDS, err);
}

static int read_logprobs(reader *r, kd_error *err) {
    openai_call *call = r->call;
    long double top = -1;
    if (call->route == OPENAI_CHAT)
        KD_TRY(get_switch(r->body, "logprobs", &call->logprobs, err));
    KD_TRY(
        get_integer(r->body, call->route == OPENAI_CHAT ? "top_logprobs" : "logprobs", 0, MAX_TOP_LOGPROBS, &top, err));
    call->logprobs |= call->route == OPENAI_CHAT ? top > 0 : top >= 0;
    call->top_logprobs = top > 0 ? (size_t)top : 0;
    put_switch(r, r->shared, "logprobs", call->logprobs);
    put_count(r, r->shared, "top_logprobs", call->top_logprobs);
    return 0;
}

/* Moonshot's API, vLLM and our own protocol each have a way to turn thinking off. */
static int read_thinking_switch(const reader *r, bool *thinks, kd_error *err) {
    const kd_json *template = kd_json_get(r->body, "chat_template_kwargs");
    const kd_json *type = kd_json_get(kd_json_get(r->body, "thinking"), "type");
    KD_TRY(get_switch(template, "thinking", thinks, err));
    KD_TRY(get_switch(template, "enable_thinking", thinks, err));
    if (!type)
        return get_switch(r->body, "thinking", thinks, err);
    *thinks = !kd_json_is_text(type, "disabled");
    return 0;
}

static int read_thinking(reader *r, kd_error *err) {
    bool thinks = true;
    KD_TRY(read_thinking_switch(r, &thinks, err));
    const kd_json *effort = kd_json_get(r->body, "reasoning_effort") ?: kd_json_get(r->body, "thinking_effort");
    if (effort) {
        size_t i = 0;
        while (i < KD_LEN(EFFORTS) && !kd_json_is_text(effort, EFFORTS[i].theirs))
            i++;
        if (i == KD_LEN(EFFORTS))
            return kd_fail(err, -EINVAL, "`%s` must be none, minimal, low, medium, high, xhigh or max",
                           effort->key.data);
        const char *ours = kd_json_is_text(effort, "medium") && !r->options->medium_effort ? "high" : EFFORTS[i].ours;
        thinks &= ours != NULL;
        if (ours)
            put_text(r, r->shared, "thinking_effort", kd_slice_of(ours));
    }
    put_switch(r, r->shared, "thinking", thinks);
    return 0;
}

/* Requests */

static kd_json *add_request(reader *r, const char *op, const kd_json *prompt) {
    kd_json *request = kd_json_append(r->call->requests, kd_json_new(r->doc, KD_JSON_OBJECT));
    put_text(r, request, "op", kd_slice_of(op));
    put_copy(r, request, kd_json_is(prompt, KD_JSON_STRING) ? "text" : "tokens", prompt);
    return request;
}

/* `prompt` is NULL for a chat, whose messages are among the shared fields. */
static void add_requests(reader *r, const kd_json *prompt) {
    openai_call *call = r->call;
    call->prompts++;
    if (call->echo)
        add_request(r, "tokenize", prompt);
    if (call->echo && call->logprobs) {
        kd_json *request = add_request(r, "eval", prompt);
        put_text(r, request, "output", kd_slice_of("scores"));
        put_count(r, request, "top_logprobs", call->top_logprobs);
    }
    for (size_t i = 0; call->generates && i < call->choices; i++) {
        kd_json *request = add_request(r, "generate", prompt);
        put_count(r, request, "seed", call->seed + i);
        KD_JSON_EACH (field, r->shared)
            put_copy(r, request, field->key.data, field);
        KD_JSON_EACH (field, r->options->defaults)
            if (!kd_json_get(r->shared, field->key.data))
                put_copy(r, request, field->key.data, field);
    }
}

static int read_chat(reader *r, kd_error *err) {
    bool parallel = true;
    KD_TRY(get_switch(r->body, "parallel_tool_calls", &parallel, err));
    r->call->one_tool_call = !parallel;
    KD_TRY(read_thinking(r, err));
    KD_TRY(openai_rewrite_messages(r->doc, openai_member(r->body, "messages"), r->call, err));
    KD_TRY(pass_on(r, CHAT_FIELDS, err));
    for (const char *const *name = JSON_TEXT_FIELDS; *name; name++) {
        const kd_json *value = kd_json_get(r->body, *name);
        if (value)
            put_text(r, r->shared, *name, value->source);
    }
    add_requests(r, NULL);
    return 0;
}

static bool is_prompt(const kd_json *value) {
    if (!kd_json_is(value, KD_JSON_ARRAY))
        return kd_json_is(value, KD_JSON_STRING);
    KD_JSON_EACH (id, value)
        if (id->kind != KD_JSON_NUMBER)
            return false;
    return true;
}

static int read_completion(reader *r, kd_error *err) {
    const kd_json *given = kd_json_get(r->body, "prompt");
    bool several = kd_json_is(given, KD_JSON_ARRAY) && !is_prompt(given);
    for (const char *const *name = JSON_TEXT_FIELDS; *name; name++)
        if (kd_json_get(r->body, *name))
            return kd_fail(err, -ENOTSUP, "`%s` goes with `messages`, not with `prompt`", *name);
    if (several && given->count * r->call->choices > OPENAI_MAX_CHOICES)
        return kd_fail(err, -E2BIG, "%" PRIu32 " prompts with an `n` of %zu are more than %d choices", given->count,
                       r->call->choices, OPENAI_MAX_CHOICES);
    const kd_json *prompt = several ? given->first : given;
    do {
        if (!is_prompt(prompt))
            return kd_fail(err, -EINVAL, "`prompt` must be a string, an array of token ids, or an array of those");
        add_requests(r, prompt);
    } while (several && (prompt = prompt->next));
    return 0;
}

int openai_read(kd_json_doc *doc, kd_json *body, const openai_options *options, openai_call *out, kd_error *err) {
    *out = (openai_call){.route = options->route, .requests = kd_json_new(doc, KD_JSON_ARRAY)};
    reader r = {doc, body, options, out, kd_json_new(doc, KD_JSON_OBJECT)};
    if (!kd_json_is(body, KD_JSON_OBJECT))
        return kd_fail(err, -EINVAL, "the body must be an object, not %s", kd_json_describe(body));
    KD_TRY(refuse_lacking(&r, err));
    KD_TRY(get_switch(body, "return_token_ids", &out->token_ids, err));
    KD_TRY(get_switch(body, "echo", &out->echo, err));
    if (out->echo && out->route == OPENAI_CHAT)
        return kd_fail(err, -ENOTSUP, "`echo` goes with `prompt`, not with `messages`");
    KD_TRY(read_sampling(&r, err));
    KD_TRY(read_logprobs(&r, err));
    KD_TRY(out->route == OPENAI_CHAT ? read_chat(&r, err) : read_completion(&r, err));
    return kd_json_doc_check(doc, err);
}

void openai_call_release(openai_call *call) {
    free(call->images);
    *call = (openai_call){0};
}
