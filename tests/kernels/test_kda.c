#include <string.h>

#include "tests/kernels/tester.h"

enum { HEADS = 2, TAPS = 4, TOKENS = 70, OFFSET = 128 };

static kn_kda seeded_layer(size_t size, float lower_bound) {
    size_t channels = HEADS * size, values = TOKENS * channels;
    static const float rates[HEADS] = {0.7f, 6};
    return (kn_kda){.q = gaussians(values, 1),
                    .k = gaussians(values, 1),
                    .v = gaussians(values, 1),
                    .decay = gaussians(values, 8),
                    .gate = gaussians(values, 1),
                    .beta = gaussians(TOKENS * HEADS, 1),
                    .conv = gaussians(3 * TAPS * channels, 0.5f),
                    .decay_bias = gaussians(channels, 1),
                    .decay_rate = rates,
                    .norm = gaussians(size, 1),
                    .lower_bound = lower_bound,
                    .eps = 1e-5f,
                    .heads = HEADS,
                    .head_size = size,
                    .taps = TAPS,
                    .state_offset = OFFSET};
}

static size_t state_bytes(const kn_kda *kda) {
    return OFFSET + HEADS * kda->head_size * (kda->head_size + 3 * (TAPS - 1)) * sizeof(float);
}

typedef struct result {
    float *out;
    void *state;
} result;

/* One call, whose spans end at `ends` and follow one another, each leaving a state of its own. */
static result run(kn_backend *backend, kn_kda kda, const size_t *ends, size_t count, bool outputs) {
    kn_span spans[8];
    void *state = NULL;
    for (size_t i = 0, start = 0; i < count; start = ends[i++]) {
        spans[i] = (kn_span){start, ends[i] - start, start, state, zeroed(state_bytes(&kda)), NULL};
        state = spans[i].state_out;
    }
    kda.out = outputs ? zeroed(TOKENS * HEADS * kda.head_size * sizeof(float)) : NULL;
    kda.batch = (kn_batch){spans, count, TOKENS};
    backend->ops->kda(backend, &kda);
    return (result){kda.out, state};
}

static void expect_floats_close(const float *got, const float *want, size_t count) {
    double *wide = zeroed(count * sizeof *wide);
    for (size_t i = 0; i < count; i++)
        wide[i] = want[i];
    expect_close(got, wide, count, 1e-5);
}

/* The scalar kernels themselves are held to Moonshot's outputs by the model's tests. */
KERNEL_TEST(kda, matches_the_reference_under_both_gates) {
    kn_backend *reference;
    cr_assert_eq(kn_cpu_open(KN_SCALAR, 1, &reference, NULL), 0);
    static const size_t sizes[] = {5, 16, 32, 48, 96, 128, 256}, whole[] = {TOKENS};
    for (size_t i = 0; i < 2 * KD_LEN(sizes); i++) {
        kn_kda kda = seeded_layer(sizes[i / 2], i % 2 ? -5 : 0);
        result got = run(backend, kda, whole, 1, true), want = run(reference, kda, whole, 1, true);
        expect_floats_close(got.out, want.out, TOKENS * HEADS * kda.head_size);
        expect_floats_close(got.state, want.state, state_bytes(&kda) / sizeof(float));
    }
    kn_close(reference);
}

KERNEL_TEST(kda, cuts_and_replays_give_the_same_bits) {
    kn_kda kda = seeded_layer(96, 0);
    static const size_t cuts[] = {1, 2, 4, 37, 69, TOKENS};
    result whole = run(backend, kda, (size_t[]){TOKENS}, 1, true), cut = run(backend, kda, cuts, KD_LEN(cuts), true);
    expect_same_bits(cut.out, whole.out, TOKENS * HEADS * kda.head_size * sizeof(float));
    expect_same_bits(cut.state, whole.state, state_bytes(&kda));

    kda.gate = NULL;
    memset((float *)kda.q, 0xff, (TOKENS - (TAPS - 1)) * HEADS * kda.head_size * sizeof(float));
    expect_same_bits(run(backend, kda, (size_t[]){TOKENS}, 1, false).state, whole.state, state_bytes(&kda));
}
