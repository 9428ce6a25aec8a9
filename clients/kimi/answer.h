/* answer.h - one `generate`, shown as it streams: the response on standard output, and all else on standard error. */
#pragma once

#include "clients/kimi/command.h"

/* The options of every command that generates. */
extern const option_spec answer_options[];

/* Applies the options, sends the request, and gives the reply that ended it, for the caller to free. With --json only
 * that reply is printed. Ctrl-C stops the answer: the reply is then a KIMI_ERROR, and a session keeps the part that was
 * shown. A second Ctrl-C, or a signal to end, gives -EINTR without waiting. */
int show_answer(const invocation *call, kimi_request *request, bool thinking_wanted, kimi_reply **last, kd_error *err);

/* The dim line of positions and speeds. */
void print_usage(const kimi_reply *last);
bool was_cut_short(const kimi_reply *last);
