/* A poll() loop with overlapping requests. Each line of input, "COUNT TEXT", starts a request to continue TEXT by COUNT
 * tokens, while earlier ones still run. The daemon may die and come back meanwhile: the client needs no repair.
 *     printf '100 Once upon a time\n5 One, two,\n' | event_loop */
#include <kimi.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct task {
    int number;
    size_t tokens;
} task;

static bool start(kimi_client *client, int number, const char *line) {
    task *t = malloc(sizeof *t);
    if (!t)
        return false;
    *t = (task){number, 0};
    char *text;
    kimi_request *request = kimi_request_new("generate");
    kimi_set_int(request, "max_tokens", strtol(line, &text, 10));
    kimi_set_text(request, "text", text);
    kimi_set_bool(request, "ignore_eos", true);
    kimi_request_set_deadline(request, 600 * 1000);
    kimi_request_set_context(request, t);
    int r = kimi_submit(client, request, NULL);
    kimi_request_free(request);
    if (r < 0) {
        printf("%d %s: %s\n", number, kimi_code_name(r), kimi_last_error());
        free(t);
    }
    return r == 0;
}

/* Returns whether the reply was its request's last. */
static bool handle(const kimi_reply *reply) {
    task *t = kimi_reply_context(reply);
    size_t count;
    switch (kimi_reply_get_type(reply)) {
    case KIMI_EVENT:
        if (kimi_value_tokens(kimi_get(reply, "tokens"), &count) && t->tokens == 0)
            printf("%d streaming\n", t->number);
        t->tokens += count;
        return false;
    case KIMI_DONE:
        printf("%d done: %zu tokens\n", t->number, t->tokens);
        break;
    case KIMI_ERROR:
        printf("%d %s: %s\n", t->number, kimi_code_name(kimi_reply_code(reply)), kimi_get_text(reply, "message"));
        break;
    }
    free(t);
    return true;
}

int main(void) {
    kimi_client *client;
    if (kimi_open(NULL, &client) < 0) {
        fprintf(stderr, "%s\n", kimi_last_error());
        return 1;
    }
    setvbuf(stdin, NULL, _IONBF, 0); /* poll cannot see what stdio has read ahead */
    setvbuf(stdout, NULL, _IOLBF, 0);

    struct pollfd watched[] = {{fileno(stdin), POLLIN, 0}, {kimi_fd(client), POLLIN, 0}};
    int lines = 0, running = 0;
    while ((watched[0].fd >= 0 || running > 0) && poll(watched, 2, -1) > 0) {
        char line[4096];
        if (watched[0].revents && fgets(line, sizeof line, stdin))
            running += start(client, ++lines, line);
        else if (watched[0].revents)
            watched[0].fd = -1;

        kimi_reply *reply;
        if (watched[1].revents && kimi_next(client, 0, &reply) > 0) {
            running -= handle(reply);
            kimi_reply_free(reply);
        }
    }
    kimi_close(client);
    return 0;
}
