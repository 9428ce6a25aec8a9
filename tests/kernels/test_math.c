#include "kernels/exact_math.h"
#include "kernels/f16.h"
#include "tests/kernels/tester.h"

Test(exact_math, follows_libm) {
    double worst_exp = 0, worst_tanh = 0;
    for (int i = -870000; i <= 870000; i++) {
        float x = (float)i * 1e-4f, small = x / 16;
        worst_exp = fmax(worst_exp, fabs(kn_exp(x) / exp(x) - 1));
        if (i)
            worst_tanh = fmax(worst_tanh, fabs(kn_tanh(small) / tanh(small) - 1));
    }
    cr_expect_lt(worst_exp, 3e-7);
    cr_expect_lt(worst_tanh, 1e-6);
}

Test(exact_math, saturates_and_passes_nan_on) {
    cr_expect_eq(kn_exp(0), 1);
    cr_expect_eq(kn_exp(-INFINITY), 0);
    cr_expect_eq(kn_sigmoid(1e30f), 1);
    cr_expect_lt(kn_sigmoid(-1e30f), 1e-37);
    cr_expect_eq(kn_tanh(-1e30f), -1);
    cr_expect(isnan(kn_exp(NAN)) && isnan(kn_sigmoid(NAN)) && isnan(kn_tanh(NAN)));
}

Test(f16, has_the_standard_values) {
    cr_expect_eq(kn_from_f16(0x3c00), 1);
    cr_expect_eq(kn_from_f16(0xc500), -5);
    cr_expect_eq(kn_from_f16(0x0001), 0x1p-24f);
    cr_expect_eq(kn_from_f16(0x7bff), 65504);
    cr_expect_eq(kn_to_f16(-1e9f), 0xfbff);
    cr_expect(isnan(kn_from_f16(kn_to_f16(NAN))));
}

Test(f16, rounds_to_nearest_and_ties_to_even) {
    size_t wrong = 0;
    for (uint16_t low = 0; low < 0x7bff; low++) {
        float middle = (kn_from_f16(low) + kn_from_f16(low + 1)) / 2;
        wrong += kn_to_f16(kn_from_f16(low)) != low || kn_to_f16(nextafterf(middle, 0)) != low ||
                 kn_to_f16(middle) != low + low % 2 || kn_to_f16(nextafterf(middle, INFINITY)) != low + 1;
    }
    cr_expect_eq(wrong, 0);
}
