#include <criterion/criterion.h>

#include "base/numbers.h"
#include "kimid/jobs/shares.h"

#define CLAIM(user, rank, wanted)                                                                                      \
    { .job = {.uid = (user), .priority = (rank)}, .demand = (wanted) }

Test(shares, users_are_equal_whatever_their_jobs_and_priorities) {
    claim claims[] = {CLAIM(1, 100, 99), CLAIM(1, 100, 99), CLAIM(1, 100, 99), CLAIM(2, -100, 99)};
    shares_divide(claims, KD_LEN(claims), 12);
    cr_assert(claims[0].share == 2 && claims[1].share == 2 && claims[2].share == 2 && claims[3].share == 6);
}

Test(shares, what_one_cannot_use_goes_to_the_next) {
    claim claims[] = {CLAIM(1, 0, 99), CLAIM(1, 5, 3), CLAIM(1, -5, 99), CLAIM(2, 0, 1)};
    shares_divide(claims, KD_LEN(claims), 12);
    cr_assert(claims[0].share == 8 && claims[1].share == 3 && claims[2].share == 0 && claims[3].share == 1);
}

Test(shares, a_single_place_stays_with_its_holder_and_then_goes_round) {
    for (size_t held = 0; held < 2; held++) {
        claim claims[] = {CLAIM(1, 0, 9), CLAIM(1, 0, 9)};
        claims[0].job.turn = 1;
        claims[0].held = held;
        shares_divide(claims, KD_LEN(claims), 1);
        cr_assert(claims[0].share == held && claims[1].share == 1 - held);
    }
}
