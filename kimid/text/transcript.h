/* transcript.h - the message that a reply has spelt so far. The parsers add to it, and it passes each addition on as a
 * piece, so the stream and the final message cannot differ. Text arrives as whole characters. */
#pragma once

#include "kimid/text/reply.h"
#include "kimid/text/stops.h"

typedef struct call_span {
    size_t number;
    size_t name, arguments, end; /* offsets in call_text */
} call_span;

/* Zeroed, it is empty and emits nothing. */
typedef struct transcript {
    void (*emit)(void *context, const reply_piece *piece);
    void *context;
    uint64_t call_seed;
    stop_set stops;
    bool stopped; /* by a stop string */
    int stop_string;

    kd_buffer content, reasoning;
    size_t content_emitted;
    kd_buffer call_text;      /* each call's name, and then its arguments */
    kd_buffer finished_calls; /* an array of call_span */
    call_span call;           /* the latest to begin */
    size_t calls_begun;
} transcript;

void transcript_release(transcript *s);
bool transcript_failed(const transcript *s);

/* Holds back what may be the start of a stop string. */
void transcript_add_content(transcript *s, kd_slice text);
/* Emits what was held back. */
void transcript_flush(transcript *s);
void transcript_add_reasoning(transcript *s, kd_slice text);
void transcript_begin_call(transcript *s, kd_slice name);
void transcript_add_arguments(transcript *s, kd_slice text);
void transcript_end_call(transcript *s);

kd_json *transcript_message(const transcript *s, kd_json_doc *doc);
