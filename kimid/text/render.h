/* render.h - what chat.c and the two chat formats share while a prompt is written.
 * The first failure sticks and later writes do nothing, so that a format reads like its grammar. */
#pragma once

#include "kimid/text/chat.h"
#include "kimid/text/element.h"
#include "kimid/text/vocabulary.h"

typedef struct tool_call {
    kd_slice id, name; /* empty if absent */
    const kd_json *arguments;
} tool_call;

/* The latest assistant message's calls. */
typedef struct call_table {
    tool_call *calls;
    const tool_call **by_id;
    size_t count;
    size_t earlier; /* calls in the messages before it */
    size_t results; /* tool messages since */
} call_table;

typedef struct renderer {
    const tokenizer *t;
    const chat_request *request;
    token_list tokens;
    kd_buffer text; /* not yet encoded; what is encoded together is a segment */
    call_table calls;
    kd_error failure;
} renderer;

void render_fail(renderer *r, int code, const char *format, ...) __attribute__((format(printf, 3, 4)));
/* Encodes `text` as ordinary text, which is why no caller's text can become a control token. */
void render_end_segment(renderer *r);
void render_segment(renderer *r, kd_slice text);
void render_control(renderer *r, control c);

/* A member that must be a string or an array if it is present. If not, it is empty or NULL. */
kd_slice render_get_text(renderer *r, const kd_json *object, const char *key);
const kd_json *render_get_array(renderer *r, const kd_json *object, const char *key);
/* Calls one function or the other for each part of the message's content. */
void render_content(renderer *r, const kd_json *message, void (*text)(renderer *, kd_slice),
                    void (*image)(renderer *, const kd_json *part));

/* Replaces the table with this assistant message's calls. */
void render_read_calls(renderer *r, const kd_json *message);
/* The call that a tool message answers, or NULL. */
const tool_call *render_find_call(renderer *r, const kd_json *message);

/* K3 only. */
void render_open_element(renderer *r, tag t);
void render_close_element(renderer *r, tag t);
void render_close_k3_turn(renderer *r, const uint32_t *turn, size_t length);

typedef struct chat_syntax {
    bool orders_results; /* a run of tool messages follows the order of the calls, if each has its call */
    void (*head)(renderer *r);
    /* `answered` is the call of a tool message in such a run, and otherwise NULL. */
    void (*message)(renderer *r, const kd_json *message, const tool_call *answered);
    void (*notices)(renderer *r);                           /* may be NULL */
    void (*open_turn)(renderer *r, const kd_json *partial); /* `partial` may be NULL */
    void (*close_turn)(renderer *r, const uint32_t *turn, size_t length);
} chat_syntax;

extern const chat_syntax K3_SYNTAX, LINEAR_SYNTAX;
