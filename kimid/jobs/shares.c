#include "kimid/jobs/shares.h"

static bool wins_tie(const claim *a, const claim *b) {
    bool a_holds = a->share < a->held, b_holds = b->share < b->held;
    return a_holds != b_holds ? a_holds : a->job.turn < b->job.turn;
}

static bool goes_before_sibling(const claim *a, const claim *b) {
    if (a->job.priority != b->job.priority)
        return a->job.priority > b->job.priority;
    return a->share != b->share ? a->share < b->share : wins_tie(a, b);
}

static claim *next_to_serve(claim *claims, const claim *end) {
    claim *best = NULL;
    size_t least = 0;
    for (claim *c = claims; c < end;) {
        claim *candidate = NULL;
        size_t total = 0;
        for (uid_t uid = c->job.uid; c < end && c->job.uid == uid; c++) {
            total += c->share;
            if (c->share < c->demand && (!candidate || goes_before_sibling(c, candidate)))
                candidate = c;
        }
        if (candidate && (!best || total < least || (total == least && wins_tie(candidate, best)))) {
            best = candidate;
            least = total;
        }
    }
    return best;
}

void shares_divide(claim *claims, size_t count, size_t places) {
    for (claim *next; count > 0 && places > 0 && (next = next_to_serve(claims, claims + count)); places--)
        next->share++;
}
