/* sequence.h - one sequence's buffers, for driving the forward pass by hand. */
#pragma once

#include "kimid/model/pass.h"

enum { MOST_POSITIONS = 704, MOST_PAGES = MOST_POSITIONS / MODEL_PAGE_POSITIONS };

typedef struct sequence {
    model *model;
    state_layout layout;
    uint32_t tokens[MOST_POSITIONS];
    size_t length; /* computed so far */
    void *state, *pages[MOST_PAGES], *journal[MOST_PAGES];
    float *logits; /* [MOST_POSITIONS, vocab] */
} sequence;

/* With random tokens, and buffers full of NaN. */
sequence *sequence_new(model *m, uint64_t seed);
void sequence_free(sequence *s);
KD_DEFINE_AUTO(sequence, sequence_free)

/* Its next `count` positions, all of them outputs. */
model_span sequence_span(const sequence *s, size_t count);
/* Computes the next counts[i] positions of each sequence, in one step, and keeps their logits. */
void step(model_pass *pass, sequence *const *sequences, const size_t *counts, size_t sequence_count);
void sequence_advance(model_pass *pass, sequence *s, size_t count);
const float *logits_at(const sequence *s, size_t position);

model_pass *new_pass(model *m);
void finish(model_pass *pass);
