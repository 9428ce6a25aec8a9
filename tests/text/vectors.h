/* vectors.h - the tiny vocabulary and its vectors. KIMID_TOKENIZER_VECTORS may name another folder of the same files,
 * for the suite `vectors`. */
#pragma once

#include <criterion/criterion.h>

#include "kimid/text/chat.h"

#define OPEN(header) "<|open|>" header "<|sep|>"
#define CLOSE(tag) "<|close|>" tag "<|sep|>"
#define END CLOSE("message") "<|end_of_msg|>"
#define ASSISTANT OPEN("message role=\"assistant\"")

/* What these return lasts until vectors_release, which is for a suite's .fini. */
const char *vectors_folder(void);
const tokenizer *vectors_tokenizer(chat_format format);
/* An array of the file's lines. */
const kd_json *vectors_read(const char *name);
/* Single quotes stand for double ones. */
const kd_json *vectors_json(const char *text);
void vectors_release(void);

const char *text_of(const kd_json *object, const char *key);
size_t number_of(const kd_json *value);
token_list ids_of(const kd_json *array);
/* The spelling of a special token stands for its id. */
token_list ids_from_markup(const tokenizer *t, const char *markup);

void expect_ids(const token_list *got, const token_list *want, const char *name);
void expect_spelling(const tokenizer *t, const uint32_t *ids, size_t count, const char *want);
