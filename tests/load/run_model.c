#include "tests/load/run_model.h"

#include <criterion/criterion.h>

#include "tests/support/random.h"

int run_prompt(model *m, uint64_t seed, size_t length, model_pause pause, logits *out, kd_error *err) {
    uint32_t tokens[MODEL_PAGE_POSITIONS];
    for (size_t i = 0; i < length; i++)
        tokens[i] = (uint32_t)random_below(&seed, TINY_VOCAB / 2);
    state_layout layout;
    state_layout_make(&m->config, m->quant, &layout);
    KD_AUTO_FREE void *state = aligned_alloc(64, layout.state_bytes), *page = aligned_alloc(64, layout.page_bytes);
    KD_AUTO(model_pass) *pass = NULL;
    KD_TRY(model_pass_new(m, length, &pass, err));
    model_span span = {.count = length, .tokens = tokens, .outputs = 1, .state_out = state, .pages = &page};
    model_pass_begin(pass, &span, 1);
    for (int more = 1; more;)
        KD_TRY(more = model_pass_advance(pass, pause, err));
    return model_pass_logits(pass, (size_t[]){length - 1}, 1, out->values, err);
}

logits logits_of(model *m, uint64_t seed) {
    logits out;
    kd_error err = {0};
    cr_assert_eq(run_prompt(m, seed, PROMPT_LENGTH, (model_pause){0}, &out, &err), 0, "%s", err.message);
    return out;
}

void expect_same_logits(model *a, model *b, uint64_t seed) {
    logits first = logits_of(a, seed), second = logits_of(b, seed);
    cr_expect(isfinite(first.values[0]) && first.values[0] != first.values[1]);
    cr_expect_arr_eq(first.values, second.values, sizeof first);
}

size_t figure(json_t *object, const char *key) {
    json_auto_t *owned = object;
    const json_t *value = json_object_get(owned, key);
    cr_assert(json_is_integer(value), "%s", key);
    return (size_t)json_integer_value(value);
}

size_t least_memory(load_settings settings) {
    settings.memory = 0;
    KD_AUTO(loader) *l = NULL;
    kd_error err = {0};
    cr_assert_eq(loader_open(&settings, &l, &err), 0, "%s", err.message);
    return planned(l, "least_budget_bytes");
}
