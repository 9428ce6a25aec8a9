/* A session: a conversation that the daemon keeps. This one is asked a question, forked, and rolled back to be asked
 * another; each answer shows how little had to be computed again. */
#include <kimi.h>
#include <stdio.h>
#include <stdlib.h>

static kimi_client *client;

static kimi_request *request_on(const kimi_reply *session, const char *op) {
    kimi_request *request = kimi_request_new(op);
    kimi_set_text(request, "session", kimi_get_text(session, "session"));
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

static void ask(const kimi_reply *session, const char *question) {
    kimi_request *request = request_on(session, "generate");
    kimi_add_message(request, "user", question);
    kimi_set_bool(request, "thinking", false);
    kimi_set_int(request, "max_tokens", 20);
    kimi_reply *done = call(request);
    printf("%s -> %d turns, %d positions reused, %d computed\n", question, (int)kimi_get_int(done, "turn_count"),
           (int)kimi_get_int(done, "usage.reused"), (int)kimi_get_int(done, "usage.computed"));
    kimi_reply_free(done);
}

int main(void) {
    if (kimi_open(NULL, &client) < 0) {
        fprintf(stderr, "%s\n", kimi_last_error());
        return 1;
    }
    kimi_reply *trip = call(kimi_request_new("session.create"));
    ask(trip, "Name a city worth a weekend.");
    kimi_reply *branch = call(request_on(trip, "session.fork"));
    ask(trip, "What should I eat there?");
    ask(branch, "How do I get there?");

    kimi_request *rollback = request_on(trip, "session.rollback");
    kimi_set_int(rollback, "turns", 2);
    kimi_reply_free(call(rollback));
    ask(trip, "What should I see there?");

    kimi_reply_free(call(request_on(branch, "session.delete")));
    kimi_reply_free(call(request_on(trip, "session.delete")));
    kimi_reply_free(branch);
    kimi_reply_free(trip);
    kimi_close(client);
    return 0;
}
