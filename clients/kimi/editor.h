/* editor.h - reading a message: from a terminal with editing and history, and otherwise a line at a time. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

typedef struct editor editor;

int editor_new(editor **out, kd_error *err);
void editor_free(editor *e);
KD_DEFINE_AUTO(editor, editor_free)

/* Puts a tidied message in the empty `out`; on a terminal the editing starts from `draft`, which may be NULL.
 * Returns 1, or 0 at the end of input, or -EINTR after a signal. */
int editor_read(editor *e, const char *prompt, const char *draft, kd_buffer *out, kd_error *err);
