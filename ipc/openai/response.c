/* response.c - from outcomes to a response. It is written as text, since log-probabilities would make a huge tree. */
#include <inttypes.h>

#include "base/numbers.h"
#include "base/utf8.h"
#include "ipc/openai/openai.h"

typedef struct writer {
    kd_buffer *out;
    const openai_call *call;
    const openai_source *source;
} writer;

/* The outcomes behind one choice. Those that the call did not need are empty. */
typedef struct choice {
    openai_outcome prompt, scores, answer;
} choice;

/* A token of a choice. The first of an echoed prompt has no scores. */
typedef struct scored_token {
    uint32_t id;
    const float *logprob, *top_logprobs;
    const uint32_t *top_tokens;
} scored_token;

static void write_text(kd_buffer *out, kd_slice bytes) {
    KD_AUTO_BUFFER text = {0};
    kd_utf8_repair(&text, bytes, false);
    kd_buffer_append_text(out, "\"");
    kd_json_escape(out, kd_buffer_slice(&text));
    kd_buffer_append_text(out, "\"");
    out->failed |= text.failed;
}

static const char *comma(size_t index) {
    return index ? "," : "";
}

static kd_slice spell(const writer *w, uint32_t token) {
    return w->source->spell(w->source->context, token);
}

static size_t requests_per_prompt(const openai_call *call) {
    return call->requests->count / call->prompts;
}

static choice choice_at(const openai_call *call, const openai_outcome *outcomes, size_t index) {
    const openai_outcome *next = outcomes + index / call->choices * requests_per_prompt(call);
    choice c = {.answer.finish = "length"};
    if (call->echo)
        c.prompt = *next++;
    if (call->echo && call->logprobs)
        c.scores = *next++;
    if (call->generates)
        c.answer = next[index % call->choices];
    return c;
}

static size_t token_count(const choice *c) {
    return c->prompt.token_count + c->answer.token_count;
}

static scored_token token_at(const writer *w, const choice *c, size_t index) {
    bool echoed = index < c->prompt.token_count;
    const openai_outcome *from = echoed ? &c->scores : &c->answer;
    size_t row = echoed ? index - 1 : index - c->prompt.token_count, top = w->call->top_logprobs;
    scored_token token = {.id = echoed ? c->prompt.tokens[index] : c->answer.tokens[row]};
    if (echoed && index == 0)
        return token;
    token.logprob = from->logprobs + row;
    token.top_tokens = top ? from->top_tokens + row * top : NULL;
    token.top_logprobs = top ? from->top_logprobs + row * top : NULL;
    return token;
}

/* Chat */

/* Leaves the object open. */
static void begin_chat_token(const writer *w, uint32_t token, float logprob) {
    kd_slice bytes = spell(w, token);
    kd_buffer_append_text(w->out, "{\"token\":");
    write_text(w->out, bytes);
    kd_buffer_printf(w->out, ",\"logprob\":%.9g,\"bytes\":[", logprob);
    for (size_t i = 0; i < bytes.size; i++)
        kd_buffer_printf(w->out, "%s%u", comma(i), (uint8_t)bytes.data[i]);
    kd_buffer_append_text(w->out, "]");
}

static void write_chat_logprobs(const writer *w, const openai_outcome *answer) {
    size_t top = w->call->top_logprobs;
    kd_buffer_append_text(w->out, "{\"content\":[");
    for (size_t i = 0; i < answer->token_count; i++) {
        kd_buffer_append_text(w->out, comma(i));
        begin_chat_token(w, answer->tokens[i], answer->logprobs[i]);
        kd_buffer_append_text(w->out, ",\"top_logprobs\":[");
        for (size_t k = 0; k < top; k++) {
            kd_buffer_append_text(w->out, comma(k));
            begin_chat_token(w, answer->top_tokens[i * top + k], answer->top_logprobs[i * top + k]);
            kd_buffer_append_text(w->out, "}");
        }
        kd_buffer_append_text(w->out, "]}");
    }
    kd_buffer_append_text(w->out, "],\"refusal\":null}");
}

static void write_message(const writer *w, const kd_json *message) {
    const kd_json *content = kd_json_get(message, "content"), *reasoning = kd_json_get(message, "reasoning_content");
    const kd_json *first_call = kd_json_first(kd_json_get(message, "tool_calls"));
    kd_buffer_append_text(w->out, "\"message\":{\"role\":\"assistant\",\"content\":");
    kd_json_write(w->out, first_call && kd_json_is_text(content, "") ? NULL : content, KD_JSON_COMPACT);
    kd_buffer_append_text(w->out, ",\"refusal\":null");
    if (reasoning) {
        kd_buffer_append_text(w->out, ",\"reasoning_content\":");
        kd_json_write(w->out, reasoning, KD_JSON_COMPACT);
    }
    for (const kd_json *call = first_call; call; call = w->call->one_tool_call ? NULL : call->next) {
        kd_buffer_append_text(w->out, call == first_call ? ",\"tool_calls\":[" : ",");
        kd_json_write(w->out, call, KD_JSON_COMPACT);
    }
    kd_buffer_append_text(w->out, first_call ? "]}" : "}");
}

/* Completions */

/* Parts of characters are spelt out as OpenAI does it, so that different tokens are different keys. */
static void write_token_name(const writer *w, uint32_t token) {
    kd_slice bytes = spell(w, token);
    if (kd_utf8_is_valid(bytes)) {
        write_text(w->out, bytes);
        return;
    }
    kd_buffer_append_text(w->out, "\"bytes:");
    for (size_t i = 0; i < bytes.size; i++)
        kd_buffer_printf(w->out, "\\\\x%02x", (uint8_t)bytes.data[i]);
    kd_buffer_append_text(w->out, "\"");
}

/* The likeliest tokens, and the one that came. */
static void write_alternatives(const writer *w, scored_token token) {
    size_t top = w->call->top_logprobs;
    bool listed = false;
    kd_buffer_append_text(w->out, "{");
    for (size_t k = 0; k < top + !listed; k++) {
        uint32_t id = k < top ? token.top_tokens[k] : token.id;
        kd_buffer_append_text(w->out, comma(k));
        write_token_name(w, id);
        kd_buffer_printf(w->out, ":%.9g", k < top ? token.top_logprobs[k] : *token.logprob);
        listed |= id == token.id;
    }
    kd_buffer_append_text(w->out, "}");
}

static size_t count_characters(kd_slice bytes) {
    size_t count = 0;
    for (size_t i = 0; i < bytes.size; i++)
        count += (bytes.data[i] & 0xc0) != 0x80;
    return count;
}

static void write_completion_logprobs(const writer *w, const choice *c) {
    enum { TOKENS, OFFSETS, LOGPROBS, TOP, COLUMNS };
    static const char *const names[] = {"tokens", "text_offset", "token_logprobs", "top_logprobs"};
    for (size_t column = 0; column < COLUMNS; column++) {
        kd_buffer_printf(w->out, "%s\"%s\":[", column ? "]," : "{", names[column]);
        for (size_t i = 0, offset = 0; i < token_count(c); i++) {
            scored_token token = token_at(w, c, i);
            kd_buffer_append_text(w->out, comma(i));
            if (column == TOKENS)
                write_token_name(w, token.id);
            else if (column == OFFSETS)
                kd_buffer_printf(w->out, "%zu", offset);
            else if (!token.logprob)
                kd_buffer_append_text(w->out, "null");
            else if (column == LOGPROBS)
                kd_buffer_printf(w->out, "%.9g", *token.logprob);
            else
                write_alternatives(w, token);
            offset += count_characters(spell(w, token.id));
        }
    }
    kd_buffer_append_text(w->out, "]}");
}

static void write_completion_text(const writer *w, const choice *c) {
    KD_AUTO_BUFFER text = {0};
    for (size_t i = 0; i < c->prompt.token_count; i++)
        kd_buffer_append_slice(&text, spell(w, c->prompt.tokens[i]));
    const kd_json *content = kd_json_get(c->answer.message, "content");
    if (content)
        kd_buffer_append_slice(&text, content->text);
    kd_buffer_append_text(w->out, "\"text\":");
    write_text(w->out, kd_buffer_slice(&text));
    w->out->failed |= text.failed;
}

/* Both */

static void write_choice(const writer *w, const choice *c, size_t index) {
    bool chat = w->call->route == OPENAI_CHAT;
    kd_buffer_printf(w->out, "%s{\"index\":%zu,", comma(index), index);
    if (chat)
        write_message(w, c->answer.message);
    else
        write_completion_text(w, c);
    kd_buffer_append_text(w->out, ",\"logprobs\":");
    if (!w->call->logprobs)
        kd_buffer_append_text(w->out, "null");
    else if (chat)
        write_chat_logprobs(w, &c->answer);
    else
        write_completion_logprobs(w, c);
    if (w->call->token_ids) {
        kd_buffer_append_text(w->out, ",\"token_ids\":[");
        for (size_t i = 0; i < c->answer.token_count; i++)
            kd_buffer_printf(w->out, "%s%" PRIu32, comma(i), c->answer.tokens[i]);
        kd_buffer_append_text(w->out, "]");
    }
    kd_buffer_printf(w->out, ",\"finish_reason\":\"%s\"}", c->answer.finish);
}

/* A prompt counts once, and as cached only as far as it was for every request. */
static void write_usage(const writer *w, const openai_outcome *outcomes) {
    const openai_call *call = w->call;
    size_t prompt = 0, cached = 0, generated = 0;
    for (size_t first = 0; first < call->prompts * call->choices; first += call->choices) {
        choice c = choice_at(call, outcomes, first);
        size_t reused = call->echo && call->logprobs ? c.scores.reused : c.answer.reused;
        prompt += call->echo ? c.prompt.token_count : c.answer.prompt;
        for (size_t i = first; i < first + call->choices; i++) {
            c = choice_at(call, outcomes, i);
            reused = kd_min(reused, c.answer.reused);
            generated += c.answer.token_count;
        }
        cached += reused;
    }
    kd_buffer_printf(w->out,
                     "\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu,"
                     "\"prompt_tokens_details\":{\"cached_tokens\":%zu}}",
                     prompt, generated, prompt + generated, cached);
}

void openai_write_response(kd_buffer *out, const openai_call *call, const openai_outcome *outcomes,
                           const openai_source *source) {
    const writer w = {out, call, source};
    bool chat = call->route == OPENAI_CHAT;
    kd_buffer_printf(
        out, "{\"id\":\"%s-%s\",\"object\":\"%s\",\"created\":%" PRId64 ",\"model\":", chat ? "chatcmpl" : "cmpl",
        source->id, chat ? "chat.completion" : "text_completion", source->created);
    write_text(out, kd_slice_of(source->model));
    kd_buffer_printf(out, ",\"system_fingerprint\":\"fp_%.16s\",\"seed\":%" PRIu64 ",\"choices\":[",
                     source->fingerprint, call->seed);
    for (size_t i = 0; i < call->prompts * call->choices; i++) {
        choice c = choice_at(call, outcomes, i);
        write_choice(&w, &c, i);
    }
    kd_buffer_append_text(out, "],");
    write_usage(&w, outcomes);
    kd_buffer_append_text(out, "}");
}

/* NULL when the request is not to blame. The protocol has one code for every limit, so the message must tell. */
static const char *name_mistake(const kd_error *failure) {
    switch (failure->code) {
    case -EINVAL:
        return "invalid_request";
    case -E2BIG:
        return strstr(failure->message, "the context") ? "context_length_exceeded" : "request_too_large";
    case -ENOTSUP:
        return "unsupported_parameter";
    case -EBADMSG:
        return "invalid_json";
    case -EEXIST:
        return "duplicate_custom_id";
    default:
        return NULL;
    }
}

void openai_write_error(kd_buffer *out, const kd_error *failure) {
    const char *mistake = name_mistake(failure);
    kd_buffer_printf(out, "\"code\":\"%s\",\"type\":\"%s\",\"param\":null,\"message\":", mistake ?: "server_error",
                     mistake ? "invalid_request_error" : "server_error");
    write_text(out, kd_slice_of(failure->message));
}
