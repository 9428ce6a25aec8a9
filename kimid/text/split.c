/* split.c - the vocabulary's splitting pattern as a scanner. Of these, the first to match gives the piece:
 *
 *     Han+
 *     prefix? capital* small+ contraction?      prefix: anything but a letter, a number, CR or LF
 *     prefix? capital+ small* contraction?      marks and caseless letters are both capital and small; Han is neither
 *     number{1,3}
 *     ' '? symbol+ [\r\n]*
 *     space* [\r\n]+
 *     space+, less the last one if something follows and others remain
 *
 * Regular expression libraries follow their own Unicode versions, and the ids must follow tiktoken's. */
#include "kimid/text/split.h"

#include <pthread.h>

#include "base/numbers.h"
#include "base/utf8.h"

enum { SLICE_CHARACTERS = 400000, RUN_CHARACTERS = 25000 };

/* A code point with none of LETTER, NUMBER and SPACE is a symbol. */
enum { CAPITAL = 1, SMALL = 2, LETTER = 4, NUMBER = 8, SPACE = 16, HAN = 32, NEWLINE = 64, END = 128 };
enum { NOT_SYMBOL = LETTER | NUMBER | SPACE | END };

static const uint8_t RUN_CLASSES[] = {
    0,                        /* other */
    LETTER | CAPITAL,         /* upper */
    LETTER | SMALL,           /* lower */
    LETTER | CAPITAL | SMALL, /* caseless */
    CAPITAL | SMALL,          /* mark */
    NUMBER,                   /* number */
    SPACE,                    /* space */
    HAN | LETTER,             /* han-letter */
    HAN | NUMBER,             /* han-number */
    HAN,                      /* han-other */
};

/* Each is a first code point << 4, and an index in RUN_CLASSES. The last run is of no class. */
static const uint32_t RUNS[] = {
#include "kimid/text/unicode_runs.inc"
};

static uint8_t classes[KD_CODE_POINTS];

static void expand_runs(void) {
    for (size_t i = 0; i + 1 < KD_LEN(RUNS); i++) {
        uint32_t first = RUNS[i] >> 4, end = RUNS[i + 1] >> 4;
        memset(classes + first, RUN_CLASSES[RUNS[i] & 15], end - first);
    }
    classes['\r'] |= NEWLINE;
    classes['\n'] |= NEWLINE;
}

void split_init(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, expand_runs);
}

size_t split_part(kd_slice text, size_t *position) {
    size_t size = 0, run = 0;
    bool run_is_space = false;
    do {
        kd_character c = kd_utf8_read(kd_slice_from(text, size));
        bool space = (classes[c.code] & SPACE) || (c.code >= 0x1c && c.code <= 0x1f); /* as Python's isspace */
        run = space == run_is_space ? run + 1 : 1;
        run_is_space = space;
        if (run > RUN_CHARACTERS)
            break;
        size += c.size;
    } while (++*position % SLICE_CHARACTERS != 0 && size < text.size);
    return size;
}

typedef struct step {
    unsigned class;
    size_t next;
} step;

static inline step look(kd_slice text, size_t at) {
    if (at == text.size)
        return (step){END, at};
    kd_character c = kd_utf8_read(kd_slice_from(text, at));
    return (step){classes[c.code], at + c.size};
}

static size_t skip(kd_slice text, size_t at, unsigned class) {
    for (step s = look(text, at); s.class & class; s = look(text, at))
        at = s.next;
    return at;
}

/* The matchers return where the match ends, or 0 for none. */

/* capital* small+ */
static size_t match_small_ending(kd_slice text, size_t at) {
    size_t last_small = 0;
    step s = look(text, at);
    for (; s.class & CAPITAL; s = look(text, s.next))
        if (s.class & SMALL)
            last_small = s.next;
    return s.class & SMALL ? skip(text, s.next, SMALL) : last_small;
}

static size_t skip_contraction(kd_slice text, size_t at) {
    static const char *const endings[] = {"s", "t", "re", "ve", "m", "ll", "d", "\u017f"}; /* long s folds to s */
    if (at == text.size || text.data[at] != '\'')
        return at;
    for (size_t i = 0; i < KD_LEN(endings); i++) {
        size_t size = strlen(endings[i]);
        if (size < text.size - at && strncasecmp(text.data + at + 1, endings[i], size) == 0)
            return at + 1 + size;
    }
    return at;
}

static size_t match_word(kd_slice text, step first) {
    size_t start = first.class & (LETTER | NUMBER | NEWLINE) ? 0 : first.next;
    size_t end = match_small_ending(text, start);
    if (!end && (first.class & SMALL))
        end = first.next; /* a mark, no use as a prefix, is a word by itself */
    if (!end && (look(text, start).class & CAPITAL))
        end = skip(text, start, CAPITAL);
    return end ? skip_contraction(text, end) : 0;
}

static size_t match_number(kd_slice text) {
    size_t end = 0;
    for (int digits = 0; digits < 3 && (look(text, end).class & NUMBER); digits++)
        end = look(text, end).next;
    return end;
}

static size_t match_symbols(kd_slice text) {
    size_t start = text.data[0] == ' ', end = start;
    for (step s = look(text, end); !(s.class & NOT_SYMBOL); s = look(text, end))
        end = s.next;
    return end > start ? skip(text, end, NEWLINE) : 0;
}

static size_t match_spaces(kd_slice text) {
    size_t end = 0, last_start = 0, last_newline = 0;
    for (step s = look(text, 0); s.class & SPACE; s = look(text, end)) {
        last_start = end;
        end = s.next;
        if (s.class & NEWLINE)
            last_newline = end;
    }
    if (last_newline)
        return last_newline;
    return end < text.size && last_start ? last_start : end;
}

size_t split_piece(kd_slice part) {
    step first = look(part, 0);
    if (first.class & HAN)
        return skip(part, first.next, HAN);
    if (first.class & NUMBER)
        return match_number(part);
    size_t end = match_word(part, first);
    if (!end)
        end = match_symbols(part);
    return end ? end : match_spaces(part);
}
