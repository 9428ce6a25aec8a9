#include "clients/kimi/trial.h"

#include "base/clock.h"
#include "base/numbers.h"

#define CONTEXT_SEED UINT64_C(0x9e3779b97f4a7c15)
enum { SPECIAL_TOKENS = 256, DECODE_PROMPT = 2 };

static void draw(uint32_t *ids, size_t count, size_t vocabulary, uint64_t *seed) {
    for (size_t i = 0; i < count; i++) {
        *seed = *seed * 6364136223846793005U + 1442695040888963407U;
        ids[i] = (*seed >> 33) % (vocabulary - SPECIAL_TOKENS);
    }
}

/* A high temperature makes the tokens vary, and with them the experts. NULL without memory. */
static kimi_request *new_request(size_t depth, size_t fresh, size_t generated, size_t vocabulary, uint64_t *seed) {
    KD_AUTO_FREE uint32_t *ids = calloc(depth + fresh, sizeof *ids);
    if (!ids)
        return NULL;
    draw(ids, depth, vocabulary, &(uint64_t){CONTEXT_SEED});
    draw(ids + depth, fresh, vocabulary, seed);
    kimi_request *request = kimi_request_new("generate");
    kimi_set_tokens(request, "tokens", ids, depth + fresh);
    kimi_set_uint(request, "max_tokens", generated);
    kimi_set_uint(request, "seed", *seed);
    kimi_set_number(request, "temperature", 2);
    kimi_set_bool(request, "ignore_eos", true);
    return request;
}

int trial_prepare(const invocation *call, const trial *t, size_t vocabulary, kd_error *err) {
    if (t->depth == 0)
        return 0;
    KD_AUTO(kimi_request) *request = new_request(t->depth, 1, 1, vocabulary, &(uint64_t){~CONTEXT_SEED});
    return call_daemon(call, request, NULL, err);
}

typedef struct tally {
    size_t started, finished; /* streams */
    size_t computed, decoded;
    double decoding_since; /* when every stream had its first token */
} tally;

static int count_reply(const kimi_reply *reply, size_t streams, tally *so_far, kd_error *err) {
    if (kimi_reply_get_type(reply) == KIMI_ERROR)
        return kd_fail(err, kimi_reply_code(reply), "%s", kimi_get_text(reply, "message"));
    if (kimi_reply_get_type(reply) == KIMI_DONE) {
        so_far->finished++;
        so_far->computed += kimi_get_int(reply, "usage.computed");
        return 0;
    }
    size_t count = 0;
    kimi_value_tokens(kimi_get(reply, "tokens"), &count);
    bool *has_started = kimi_reply_context(reply);
    if (so_far->started == streams) {
        so_far->decoded += count;
    } else if (count && !*has_started) {
        *has_started = true;
        so_far->started++;
        so_far->decoding_since = kd_now();
    }
    return 0;
}

int trial_run(const invocation *call, const trial *t, size_t vocabulary, uint64_t *seed, trial_result *out,
              kd_error *err) {
    KD_AUTO_FREE bool *has_started = calloc(t->streams, sizeof *has_started);
    if (!has_started)
        return kd_no_memory(err);
    double start = kd_now();
    for (size_t i = 0; i < t->streams; i++) {
        KD_AUTO(kimi_request) *request = t->decodes
                                             ? new_request(t->depth, DECODE_PROMPT, t->tokens + 1, vocabulary, seed)
                                             : new_request(t->depth, t->tokens, 1, vocabulary, seed);
        kimi_request_set_context(request, &has_started[i]);
        int r = kimi_submit(call->client, request, NULL);
        if (r < 0)
            return kd_fail(err, r, "%s", kimi_last_error());
    }
    tally so_far = {0};
    while (so_far.finished < t->streams) {
        KD_AUTO(kimi_reply) *reply = NULL;
        int r = kimi_next(call->client, -1, &reply);
        if (r < 0)
            return kd_fail(err, r, "%s", kimi_last_error());
        if (r > 0)
            KD_TRY(count_reply(reply, t->streams, &so_far, err));
    }
    double end = kd_now();
    out->seconds = end - start;
    out->tokens_per_second = t->decodes ? (double)so_far.decoded / (end - so_far.decoding_since)
                                        : (double)kd_min(so_far.computed, t->tokens * t->streams) / out->seconds;
    return 0;
}
