/* A job: sends the JSON Lines on standard input, waits until the daemon has worked through them, and prints the
 * results. A program may as well leave after `job.seal`, and come back for the results another day. */
#include <kimi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static kimi_client *client;

static kimi_request *request_on(const kimi_reply *job, const char *op) {
    kimi_request *request = kimi_request_new(op);
    kimi_set_text(request, "job", kimi_get_text(job, "job"));
    return request;
}

/* Frees the request, and returns its `done`. */
static kimi_reply *call(kimi_request *request) {
    kimi_reply *done;
    int r = kimi_call(client, request, NULL, NULL, &done);
    kimi_request_free(request);
    if (r < 0) {
        fprintf(stderr, "%s: %s\n", kimi_code_name(r), kimi_last_error());
        exit(1);
    }
    return done;
}

/* A piece may end anywhere, also inside a line. */
static void send_lines(const kimi_reply *job) {
    static char piece[1 << 16];
    for (size_t offset = 0; !feof(stdin) && !ferror(stdin);) {
        size_t size = fread(piece, 1, sizeof piece, stdin);
        kimi_request *append = request_on(job, "job.append");
        kimi_set_uint(append, "offset", offset);
        kimi_set_bytes(append, "data", piece, size);
        kimi_reply_free(call(append));
        offset += size;
    }
    kimi_reply_free(call(request_on(job, "job.seal")));
}

static bool has_ended(const kimi_reply *job) {
    kimi_reply *now = call(request_on(job, "job.get"));
    bool ended = kimi_get(now, "ended");
    kimi_reply_free(now);
    return ended;
}

static void print_results(const kimi_reply *job) {
    int64_t cursor = 0;
    do {
        kimi_request *request = request_on(job, "job.results");
        kimi_set_int(request, "cursor", cursor);
        kimi_reply *page = call(request);
        const kimi_value *results = kimi_get(page, "results");
        for (size_t i = 0; i < kimi_value_count(results); i++)
            puts(kimi_value_text(kimi_value_at(results, i), NULL));
        cursor = kimi_get_int(page, "cursor");
        kimi_reply_free(page);
    } while (cursor > 0);
}

int main(void) {
    if (kimi_open(NULL, &client) < 0) {
        fprintf(stderr, "%s\n", kimi_last_error());
        return 1;
    }
    kimi_reply *job = call(kimi_request_new("job.create"));
    send_lines(job);
    while (!has_ended(job))
        sleep(1);
    print_results(job);
    kimi_reply_free(call(request_on(job, "job.delete")));
    kimi_reply_free(job);
    kimi_close(client);
    return 0;
}
