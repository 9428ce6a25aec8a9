#include "tests/text/vectors.h"

#include "base/files.h"
#include "tests/support/scratch.h"

static kd_json_doc doc;
static tokenizer *tokenizers[2];

const char *vectors_folder(void) {
    return getenv("KIMID_TOKENIZER_VECTORS") ?: FIXTURES "/tiny-tokenizer";
}

static kd_buffer read_file(const char *name) {
    KD_AUTO_FREE char *path = kd_join_path(vectors_folder(), name);
    kd_buffer file = {0};
    kd_error err;
    cr_assert_eq(kd_read_file(path, SIZE_MAX, &file, &err), 0, "%s", err.message);
    return file;
}

const tokenizer *vectors_tokenizer(chat_format format) {
    if (tokenizers[format])
        return tokenizers[format];
    KD_AUTO_BUFFER ranks = read_file("tiktoken.model");
    KD_AUTO_BUFFER config = read_file(format == CHAT_K3 ? "tokenizer_config.json" : "tokenizer_config.linear.json");
    scratch_write("tiktoken.model", ranks.data, ranks.size);
    scratch_write("tokenizer_config.json", config.data, config.size);
    kd_error err;
    cr_assert_eq(tokenizer_load(scratch_folder(), &tokenizers[format], &err), 0, "%s", err.message);
    cr_assert_eq(tokenizer_format(tokenizers[format]), format);
    return tokenizers[format];
}

static kd_json *parse(const char *text) {
    kd_json *value;
    kd_error err;
    cr_assert_eq(kd_json_parse(&doc, kd_slice_of(text), KD_JSON_STRICT, &value, &err), 0, "%s", err.message);
    return value;
}

const kd_json *vectors_read(const char *name) {
    KD_AUTO_BUFFER file = read_file(name);
    kd_json *lines = kd_json_new(&doc, KD_JSON_ARRAY);
    for (char *line = strtok(file.data, "\n"); line; line = strtok(NULL, "\n"))
        kd_json_append(lines, parse(line));
    cr_assert_gt(lines->count, 0);
    cr_log_info("%s has %u vectors", name, lines->count);
    return lines;
}

const kd_json *vectors_json(const char *text) {
    KD_AUTO_FREE char *copy = strdup(text);
    for (char *quote = strchr(copy, '\''); quote; quote = strchr(quote, '\''))
        *quote = '"';
    return parse(copy);
}

void vectors_release(void) {
    kd_json_doc_release(&doc);
    tokenizer_free(KD_MOVE(tokenizers[CHAT_K3]));
    tokenizer_free(KD_MOVE(tokenizers[CHAT_LINEAR]));
    scratch_remove();
}

const char *text_of(const kd_json *object, const char *key) {
    const kd_json *value = kd_json_get(object, key);
    return value ? value->text.data : "";
}

size_t number_of(const kd_json *value) {
    return strtoull(value->text.data, NULL, 10);
}

token_list ids_of(const kd_json *array) {
    token_list list = {0};
    KD_JSON_EACH (id, array)
        cr_assert_eq(token_list_append(&list, &(uint32_t){number_of(id)}, 1, NULL), 0);
    return list;
}

static uint32_t special_at(const tokenizer *t, const char *text) {
    for (uint32_t id = tokenizer_size(t) - 1; strchr("<[", *text) && tokenizer_is_special(t, id); id--)
        if (strncmp(text, tokenizer_bytes(t, id).data, tokenizer_bytes(t, id).size) == 0)
            return id;
    return TOKEN_NONE;
}

token_list ids_from_markup(const tokenizer *t, const char *markup) {
    token_list list = {0};
    while (*markup) {
        size_t size = 0;
        while (markup[size] && special_at(t, markup + size) == TOKEN_NONE)
            size++;
        cr_assert_eq(tokenizer_encode(t, (kd_slice){markup, size}, SIZE_MAX, &list, NULL), 0);
        uint32_t special = special_at(t, markup + size);
        cr_assert_eq(token_list_append(&list, &special, special != TOKEN_NONE, NULL), 0);
        markup += size + tokenizer_bytes(t, special).size;
    }
    return list;
}

void expect_ids(const token_list *got, const token_list *want, const char *name) {
    size_t same = 0;
    while (same < got->count && same < want->count && got->ids[same] == want->ids[same])
        same++;
    cr_expect(same == got->count && same == want->count, "%s: got %zu ids, want %zu; %zu agree", name, got->count,
              want->count, same);
}

void expect_spelling(const tokenizer *t, const uint32_t *ids, size_t count, const char *want) {
    KD_AUTO_BUFFER text = {0};
    cr_assert_eq(tokenizer_decode(t, ids, count, &text, NULL), 0);
    cr_expect_str_eq(text.data, want, "got\n%s\nwant\n%s", text.data, want);
}
