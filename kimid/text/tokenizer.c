/* tokenizer.c - byte-pair encoding, and decoding.
 * A piece starts as single bytes, and the adjacent pair that forms the token of lowest rank is merged until none does.
 * A piece may have 100,000 bytes, so the pairs wait in a heap. Stale ones are skipped as they come up. */
#include "base/numbers.h"
#include "base/utf8.h"
#include "kimid/text/split.h"
#include "kimid/text/vocabulary.h"

int token_list_append(token_list *list, const uint32_t *ids, size_t count, kd_error *err) {
    if (count > list->capacity - list->count) {
        size_t capacity = kd_max(kd_add_capped(list->count, count), kd_max(2 * list->capacity, 64));
        uint32_t *grown = reallocarray(list->ids, capacity, sizeof *grown);
        if (!grown)
            return kd_no_memory(err);
        list->ids = grown;
        list->capacity = capacity;
    }
    for (size_t i = 0; i < count; i++)
        list->ids[list->count++] = ids[i];
    return 0;
}

void token_list_release(token_list *list) {
    free(list->ids);
    *list = (token_list){0};
}

/* A token in the making, stored at the index of its first byte. */
typedef struct symbol {
    uint32_t previous, next;
    uint32_t id;
    uint32_t merged_id; /* of this and the next together, or TOKEN_NONE */
} symbol;

typedef struct merger {
    const tokenizer *t;
    kd_slice piece;
    symbol *symbols;
    uint64_t *heap; /* merged_id << 32 | index, so that the least is the lowest rank, and the leftmost of those */
    size_t heap_size;
} merger;

static void heap_push(merger *m, uint64_t pair) {
    size_t at = m->heap_size++;
    for (; at > 0 && m->heap[(at - 1) / 2] > pair; at = (at - 1) / 2)
        m->heap[at] = m->heap[(at - 1) / 2];
    m->heap[at] = pair;
}

static uint64_t heap_pop(merger *m) {
    uint64_t least = m->heap[0], moved = m->heap[--m->heap_size];
    size_t at = 0;
    for (size_t child = 1; child < m->heap_size; at = child, child = 2 * at + 1) {
        child += child + 1 < m->heap_size && m->heap[child + 1] < m->heap[child];
        if (m->heap[child] >= moved)
            break;
        m->heap[at] = m->heap[child];
    }
    m->heap[at] = moved;
    return least;
}

static uint32_t find_range(const merger *m, uint32_t start, uint32_t end) {
    return vocabulary_find(m->t, (kd_slice){m->piece.data + start, end - start});
}

static void offer_pair(merger *m, uint32_t index) {
    symbol *s = &m->symbols[index];
    s->merged_id = s->next < m->piece.size ? find_range(m, index, m->symbols[s->next].next) : TOKEN_NONE;
    if (s->merged_id != TOKEN_NONE)
        heap_push(m, (uint64_t)s->merged_id << 32 | index);
}

static void merge_pair(merger *m, uint32_t index) {
    symbol *s = &m->symbols[index], *absorbed = &m->symbols[s->next];
    s->id = s->merged_id;
    s->next = absorbed->next;
    absorbed->merged_id = TOKEN_NONE;
    if (s->next < m->piece.size)
        m->symbols[s->next].previous = index;
    offer_pair(m, index);
    if (index > 0)
        offer_pair(m, s->previous);
}

static int encode_piece(const tokenizer *t, kd_slice piece, kd_buffer *scratch, token_list *out, kd_error *err) {
    uint32_t whole = vocabulary_find(t, piece), size = (uint32_t)piece.size;
    if (whole != TOKEN_NONE)
        return token_list_append(out, &whole, 1, err);
    /* A merge takes one pair from the heap and adds at most two. */
    kd_buffer_truncate(scratch, 0);
    uint64_t *heap = kd_buffer_extend(scratch, size * (2 * sizeof *heap + sizeof(symbol)));
    if (!heap)
        return kd_no_memory(err);
    merger m = {.t = t, .piece = piece, .heap = heap, .symbols = (symbol *)(heap + 2 * size)};
    for (uint32_t i = 0; i < size; i++)
        m.symbols[i] = (symbol){.previous = i - 1, .next = i + 1, .id = find_range(&m, i, i + 1)};
    for (uint32_t i = 0; i < size; i++)
        offer_pair(&m, i);
    while (m.heap_size) {
        uint64_t pair = heap_pop(&m);
        if (m.symbols[(uint32_t)pair].merged_id == pair >> 32)
            merge_pair(&m, (uint32_t)pair);
    }
    for (uint32_t i = 0; i < size; i = m.symbols[i].next)
        KD_TRY(token_list_append(out, &m.symbols[i].id, 1, err));
    return 0;
}

int tokenizer_encode(const tokenizer *t, kd_slice text, size_t limit, token_list *out, kd_error *err) {
    size_t valid = kd_utf8_valid_size(text), characters = 0;
    if (valid < text.size)
        return kd_fail(err, -EINVAL, "the text is not UTF-8 at byte %zu", valid);
    KD_AUTO_BUFFER scratch = {0};
    while (text.size && out->count <= limit) {
        kd_slice part = {text.data, split_part(text, &characters)};
        text = kd_slice_from(text, part.size);
        while (part.size) {
            kd_slice piece = {part.data, split_piece(part)};
            KD_TRY(encode_piece(t, piece, &scratch, out, err));
            part = kd_slice_from(part, piece.size);
        }
    }
    if (out->count > limit)
        return kd_fail(err, -E2BIG, "the input has at least %zu tokens, and the limit is %zu", out->count, limit);
    return 0;
}

int tokenizer_decode(const tokenizer *t, const uint32_t *ids, size_t count, kd_buffer *out, kd_error *err) {
    KD_AUTO_BUFFER bytes = {0};
    for (size_t i = 0; i < count; i++) {
        if (ids[i] >= tokenizer_size(t))
            return kd_fail(err, -EINVAL, "the token id %u is past the vocabulary of %zu", ids[i], tokenizer_size(t));
        kd_buffer_append_slice(&bytes, tokenizer_bytes(t, ids[i]));
    }
    kd_utf8_repair(out, kd_buffer_slice(&bytes), false);
    return bytes.failed || out->failed ? kd_no_memory(err) : 0;
}
