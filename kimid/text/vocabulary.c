/* vocabulary.c - reads a checkpoint's vocabulary, and looks tokens up by id and by bytes. */
#include "kimid/text/vocabulary.h"

#include <endian.h>
#include <sodium.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/files.h"
#include "base/json/json.h"
#include "base/numbers.h"
#include "kimid/text/split.h"

#define MAX_FILE_SIZE (64 * KD_MIB)

const char *const CONTROL_SPELLINGS[CONTROL_COUNT] = {
    [CONTROL_OPEN] = "<|open|>",
    [CONTROL_CLOSE] = "<|close|>",
    [CONTROL_SEP] = "<|sep|>",
    [CONTROL_END_OF_MSG] = "<|end_of_msg|>",
    [CONTROL_MEDIA_BEGIN] = "<|media_begin|>",
    [CONTROL_MEDIA_CONTENT] = "<|media_content|>",
    [CONTROL_MEDIA_PAD] = "<|media_pad|>",
    [CONTROL_MEDIA_END] = "<|media_end|>",
    [CONTROL_IM_USER] = "<|im_user|>",
    [CONTROL_IM_ASSISTANT] = "<|im_assistant|>",
    [CONTROL_IM_SYSTEM] = "<|im_system|>",
    [CONTROL_IM_MIDDLE] = "<|im_middle|>",
    [CONTROL_IM_END] = "<|im_end|>",
    [CONTROL_SECTION_BEGIN] = "<|tool_calls_section_begin|>",
    [CONTROL_SECTION_END] = "<|tool_calls_section_end|>",
    [CONTROL_CALL_BEGIN] = "<|tool_call_begin|>",
    [CONTROL_ARGUMENT_BEGIN] = "<|tool_call_argument_begin|>",
    [CONTROL_CALL_END] = "<|tool_call_end|>",
};

size_t tokenizer_size(const tokenizer *t) {
    return t->ranks + SPECIAL_TOKENS;
}

kd_digest tokenizer_digest(const tokenizer *t) {
    return t->digest;
}

chat_format tokenizer_format(const tokenizer *t) {
    return t->format;
}

uint32_t tokenizer_image_id(const tokenizer *t) {
    return t->controls[CONTROL_MEDIA_PAD];
}

bool tokenizer_is_special(const tokenizer *t, uint32_t id) {
    return id >= t->ranks;
}

void tokenizer_set_more_stops(tokenizer *t, const uint32_t *ids, size_t count) {
    t->more_stops = ids;
    t->more_stop_count = count;
}

bool tokenizer_is_stop(const tokenizer *t, uint32_t id) {
    for (size_t i = 0; i < t->more_stop_count; i++)
        if (id == t->more_stops[i])
            return true;
    return id == t->end_of_turn || id == t->end_of_text;
}

kd_slice tokenizer_bytes(const tokenizer *t, uint32_t id) {
    if (id >= tokenizer_size(t))
        return kd_slice_of("");
    return (kd_slice){t->bytes.data + t->spans[id].offset, t->spans[id].size};
}

control vocabulary_control(const tokenizer *t, uint32_t id) {
    control c = 0;
    while (c < CONTROL_COUNT && t->controls[c] != id)
        c++;
    return c;
}

/* The slot that holds these bytes, or the free one where they belong. */
static index_slot *find_slot(const tokenizer *t, kd_slice bytes, uint32_t *check) {
    uint64_t hash = XXH3_64bits(bytes.data, bytes.size);
    *check = (uint32_t)(hash >> 32) | 1;
    for (;; hash++) {
        index_slot *slot = &t->index[hash & t->index_mask];
        if (!slot->check || (slot->check == *check && kd_slice_compare(tokenizer_bytes(t, slot->id), bytes) == 0))
            return slot;
    }
}

uint32_t vocabulary_find(const tokenizer *t, kd_slice bytes) {
    uint32_t check;
    const index_slot *slot = find_slot(t, bytes, &check);
    return slot->check ? slot->id : TOKEN_NONE;
}

static bool read_decimal(kd_slice text, size_t *out) {
    *out = 0;
    for (size_t i = 0; i < text.size; i++) {
        if (!isdigit((unsigned char)text.data[i]))
            return false;
        *out = kd_add_capped(kd_mul_capped(*out, 10), (size_t)(text.data[i] - '0'));
    }
    return text.size > 0;
}

/* Takes a line from the front of `rest`, and returns it trimmed. */
static kd_slice take_line(kd_slice *rest) {
    const char *newline = memchr(rest->data, '\n', rest->size);
    kd_slice line = {rest->data, newline ? (size_t)(newline - rest->data) + 1 : rest->size};
    *rest = kd_slice_from(*rest, line.size);
    return kd_slice_trim(line);
}

/* A line is a token's bytes in base64, a space, and its rank. */
static int read_rank(tokenizer *t, kd_slice line, kd_error *err) {
    size_t offset = t->bytes.size, size, rank;
    uint8_t *bytes = kd_buffer_extend(&t->bytes, line.size);
    if (!bytes)
        return kd_no_memory(err);
    const char *end;
    if (sodium_base642bin(bytes, line.size, line.data, line.size, NULL, &size, &end, sodium_base64_VARIANT_ORIGINAL) ||
        !size || !isblank((unsigned char)*end) ||
        !read_decimal(kd_slice_trim(kd_slice_from(line, (size_t)(end - line.data))), &rank))
        return kd_fail(err, -EINVAL, "expected a token in base64, a space and a rank");
    kd_buffer_truncate(&t->bytes, offset + size);
    if (rank >= t->ranks)
        return kd_fail(err, -EINVAL, "ranks have a gap: expected one below %zu, found %zu", t->ranks, rank);
    if (t->spans[rank].size)
        return kd_fail(err, -EINVAL, "rank %zu is repeated", rank);
    t->spans[rank] = (token_span){(uint32_t)offset, (uint32_t)size};
    uint32_t check;
    index_slot *slot = find_slot(t, tokenizer_bytes(t, rank), &check);
    if (slot->check)
        return kd_fail(err, -EINVAL, "the token of rank %u is repeated", slot->id);
    *slot = (index_slot){check, (uint32_t)rank};
    return 0;
}

static int read_ranks(tokenizer *t, kd_slice file, kd_error *err) {
    if (kd_slice_starts_with(file, "version https://git-lfs"))
        return kd_fail(err, -EINVAL, "expected the vocabulary, found a Git LFS pointer to it; run git lfs pull");
    for (kd_slice rest = file; rest.size;)
        t->ranks += take_line(&rest).size > 0;
    while (t->index_mask < 2 * t->ranks)
        t->index_mask = t->index_mask * 2 + 1;
    t->spans = calloc(tokenizer_size(t), sizeof *t->spans);
    t->index = calloc(t->index_mask + 1, sizeof *t->index);
    if (!t->spans || !t->index)
        return kd_no_memory(err);
    for (size_t number = 1; file.size; number++) {
        kd_slice line = take_line(&file);
        if (line.size && read_rank(t, line, err) < 0)
            return kd_fail(err, err->code, "line %zu: %s", number, err->message);
    }
    for (int byte = 0; byte <= UINT8_MAX; byte++)
        if (vocabulary_find(t, (kd_slice){&(char){(char)byte}, 1}) == TOKEN_NONE)
            return kd_fail(err, -EINVAL, "expected a token for every byte, found none for 0x%02x", byte);
    return 0;
}

/* Hugging Face saves a token as its spelling, or as an object that holds it. */
static const kd_json *spelling_of(const kd_json *token) {
    const kd_json *spelling = kd_json_is(token, KD_JSON_OBJECT) ? kd_json_get(token, "content") : token;
    return kd_json_is(spelling, KD_JSON_STRING) ? spelling : NULL;
}

static int read_spellings(tokenizer *t, const kd_json *added, kd_error *err) {
    if (!kd_json_is(added, KD_JSON_OBJECT))
        return kd_fail(err, -EINVAL, "added_tokens_decoder: expected an object, found %s", kd_json_describe(added));
    const kd_json *spellings[SPECIAL_TOKENS] = {0};
    KD_JSON_EACH (token, added) {
        size_t id;
        if (!read_decimal(token->key, &id) || !spelling_of(token))
            return kd_fail(err, -EINVAL, "added token \"%s\": expected a decimal id and a content", token->key.data);
        if (id < t->ranks)
            return kd_fail(err, -EINVAL, "expected added tokens after tiktoken.model's %zu ranks, found the id %zu",
                           t->ranks, id);
        if (id < tokenizer_size(t))
            spellings[id - t->ranks] = spelling_of(token);
    }
    for (size_t id = t->ranks; id < tokenizer_size(t); id++) {
        size_t offset = t->bytes.size;
        if (spellings[id - t->ranks])
            kd_buffer_append_slice(&t->bytes, spellings[id - t->ranks]->text);
        else
            kd_buffer_printf(&t->bytes, "<|reserved_token_%zu|>", id);
        t->spans[id] = (token_span){(uint32_t)offset, (uint32_t)(t->bytes.size - offset)};
    }
    return t->bytes.failed ? kd_no_memory(err) : 0;
}

static uint32_t find_special(const tokenizer *t, const char *spelling) {
    for (uint32_t id = (uint32_t)t->ranks; id < tokenizer_size(t); id++)
        if (kd_slice_is(tokenizer_bytes(t, id), spelling))
            return id;
    return TOKEN_NONE;
}

/* A format's tokens for images and for tools may be absent; they are asked for when a prompt needs them. */
static int find_controls(tokenizer *t, kd_error *err) {
    for (control c = 0; c < CONTROL_COUNT; c++)
        t->controls[c] = find_special(t, CONTROL_SPELLINGS[c]);
    t->format = t->controls[CONTROL_OPEN] != TOKEN_NONE ? CHAT_K3 : CHAT_LINEAR;
    control first = t->format == CHAT_K3 ? CONTROL_OPEN : CONTROL_IM_USER;
    control last = t->format == CHAT_K3 ? CONTROL_END_OF_MSG : CONTROL_IM_END;
    for (control c = first; c <= last; c++)
        if (t->controls[c] == TOKEN_NONE)
            return kd_fail(err, -EINVAL, "expected %s%s among the %d ids after tiktoken.model's %zu ranks, found none",
                           c == CONTROL_IM_USER ? "<|open|> or " : "", CONTROL_SPELLINGS[c], SPECIAL_TOKENS, t->ranks);
    t->end_of_turn = t->controls[last];
    return 0;
}

static int read_config(tokenizer *t, kd_slice file, kd_error *err) {
    KD_AUTO_JSON_DOC doc = {0};
    kd_json *config;
    KD_TRY(kd_json_parse(&doc, file, KD_JSON_LENIENT, &config, err)); /* Python writes Infinity for no limit */
    KD_TRY(read_spellings(t, kd_json_get(config, "added_tokens_decoder"), err));
    const kd_json *eos = spelling_of(kd_json_get(config, "eos_token"));
    t->end_of_text = find_special(t, eos ? eos->text.data : "[EOS]");
    return find_controls(t, err);
}

static int read_part(tokenizer *t, const char *folder, const char *name,
                     int (*read_text)(tokenizer *, kd_slice, kd_error *), kd_error *err) {
    KD_AUTO_FREE char *path = kd_join_path(folder, name);
    if (!path)
        return kd_no_memory(err);
    KD_AUTO_BUFFER file = {0};
    KD_TRY(kd_read_text_file(path, MAX_FILE_SIZE, &file, err));
    kd_error cause;
    if (read_text(t, kd_buffer_slice(&file), &cause) < 0)
        return kd_fail(err, cause.code, "%s: %s", path, cause.message);
    return 0;
}

/* Stored sessions hold this digest, so it must never change: for each id in order, a 32-bit size and the bytes. */
static int compute_digest(tokenizer *t, kd_error *err) {
    KD_AUTO_BUFFER listing = {0};
    for (uint32_t id = 0; id < tokenizer_size(t); id++) {
        uint32_t size = htole32(t->spans[id].size);
        kd_buffer_append(&listing, &size, sizeof size);
        kd_buffer_append_slice(&listing, tokenizer_bytes(t, id));
    }
    if (listing.failed)
        return kd_no_memory(err);
    crypto_generichash(t->digest.bytes, sizeof t->digest.bytes, (uint8_t *)listing.data, listing.size, NULL, 0);
    return 0;
}

int tokenizer_load(const char *folder, tokenizer **out, kd_error *err) {
    if (sodium_init() < 0)
        return kd_fail(err, -EIO, "libsodium did not start");
    split_init();
    KD_AUTO(tokenizer) *t = calloc(1, sizeof *t);
    if (!t)
        return kd_no_memory(err);
    KD_TRY(read_part(t, folder, "tiktoken.model", read_ranks, err));
    KD_TRY(read_part(t, folder, "tokenizer_config.json", read_config, err));
    KD_TRY(compute_digest(t, err));
    *out = KD_MOVE(t);
    return 0;
}

void tokenizer_free(tokenizer *t) {
    if (!t)
        return;
    kd_buffer_release(&t->bytes);
    free(t->spans);
    free(t->index);
    free(t);
}
