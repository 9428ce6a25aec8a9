#include "tests/kernels/tester.h"

static const size_t WIDTHS[] = {3, 16, 77, 7168};
enum { ROWS = 11 };

static double inverse_rms(const float *x, size_t width, double mean, double eps) {
    double squares = 0;
    for (size_t i = 0; i < width; i++)
        squares += (x[i] - mean) * (x[i] - mean);
    return 1 / sqrt(squares / (double)width + eps);
}

static void check_norm(kn_backend *backend, size_t width, const float *bias) {
    size_t stride = width + 5;
    float *x = gaussians(ROWS * stride, 0.01f), *weight = gaussians(width, 1);
    double *want = zeroed(ROWS * stride * sizeof *want);
    for (size_t at = 0; at < ROWS * stride; at += stride) {
        double mean = 0;
        for (size_t i = 0; bias && i < width; i++)
            mean += x[at + i] / (double)width;
        double scale = inverse_rms(x + at, width, mean, 1e-5);
        for (size_t i = 0; i < stride; i++)
            want[at + i] = i < width ? weight[i] * (x[at + i] - mean) * scale + (bias ? bias[i] : 0) : x[at + i];
    }
    backend->ops->norm(backend, &(kn_norm){x, x, weight, bias, ROWS, width, stride, 1e-5f});
    expect_close(x, want, ROWS * stride, 1e-6);
}

KERNEL_TEST(rows, norms_work_in_place_and_keep_to_their_width) {
    for (size_t i = 0; i < KD_LEN(WIDTHS); i++) {
        check_norm(backend, WIDTHS[i], NULL);
        check_norm(backend, WIDTHS[i], gaussians(WIDTHS[i], 1));
    }
}

KERNEL_TEST(rows, mix_weighs_raw_entries_by_their_normalised_scores) {
    enum { ENTRIES = 3, WIDTH = 77 };
    const float *entries[ENTRIES] = {gaussians(ROWS * WIDTH, 1), gaussians(ROWS * WIDTH, 5),
                                     gaussians(ROWS * WIDTH, 0.1f)};
    float *probe = gaussians(WIDTH, 0.2f), got[ROWS * WIDTH];
    double want[ROWS * WIDTH] = {0};
    for (size_t at = 0; at < KD_LEN(want); at += WIDTH) {
        double weights[ENTRIES], total = 0;
        for (size_t j = 0; j < ENTRIES; j++) {
            double score = 0;
            for (size_t i = 0; i < WIDTH; i++)
                score += (double)probe[i] * entries[j][at + i];
            total += weights[j] = exp(score * inverse_rms(entries[j] + at, WIDTH, 0, 1e-5));
        }
        for (size_t j = 0; j < ENTRIES; j++)
            for (size_t i = 0; i < WIDTH; i++)
                want[at + i] += weights[j] / total * entries[j][at + i];
    }
    backend->ops->mix(backend, &(kn_mix){got, entries, probe, ENTRIES, ROWS, WIDTH, 1e-5f});
    expect_close(got, want, KD_LEN(want), 2e-6);
}

KERNEL_TEST(rows, the_two_gelus_differ_as_published) {
    float by_tanh[] = {-3, -1, 0.5f, 2, 40}, by_erf[] = {-3, -1, 0.5f, 2, 40};
    backend->ops->gelu(backend, KN_GELU_TANH, by_tanh, 4);
    backend->ops->gelu(backend, KN_GELU_ERF, by_erf, 4);
    expect_close(by_tanh, (double[]){-0.00363739, -0.15880801, 0.34571401, 1.95459769, 40}, 5, 2e-8);
    expect_close(by_erf, (double[]){-0.00404969, -0.15865525, 0.34573123, 1.95449974, 40}, 5, 2e-8);
}

KERNEL_TEST(router, the_bias_selects_but_does_not_weigh_and_ties_go_low) {
    const float three_quarters = logf(3), logits[] = {0, three_quarters, 0, -three_quarters, 0},
                bias[] = {0, 0, 0, 1, 0};
    uint32_t choices[3];
    float weights[3];
    backend->ops->route(backend, &(kn_route){choices, weights, logits, bias, 1, 5, 3, true, 3});
    expect_same_bits(choices, (uint32_t[]){3, 1, 0}, sizeof choices);
    expect_close(weights, (double[]){0.5, 1.5, 1}, 3, 1e-6);
    backend->ops->route(backend, &(kn_route){choices, weights, logits, bias, 1, 5, 3, false, 1});
    expect_close(weights, (double[]){0.25, 0.75, 0.5}, 3, 1e-6);
}

KERNEL_TEST(router, nan_gives_distinct_experts_and_shows_in_the_weights) {
    const float logits[] = {NAN, NAN, NAN, NAN}, bias[4] = {0};
    uint32_t choices[2];
    float weights[2];
    backend->ops->route(backend, &(kn_route){choices, weights, logits, bias, 1, 4, 2, true, 1});
    cr_expect(choices[0] < 4 && choices[1] < 4 && choices[0] != choices[1]);
    cr_expect(isnan(weights[0]));
}
