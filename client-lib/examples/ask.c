/* Asks one question and prints the answer as it comes.
 *     ask "Why is the sky blue?" */
#include <kimi.h>
#include <stdio.h>

static bool print_piece(const kimi_reply *event, void *stream) {
    const char *text = kimi_get_text(event, "text");
    return !text || (fputs(text, stream) >= 0 && fflush(stream) == 0);
}

int main(int argc, char **argv) {
    kimi_client *client;
    if (argc != 2 || kimi_open(NULL, &client) < 0) {
        fprintf(stderr, "%s\n", argc != 2 ? "usage: ask QUESTION" : kimi_last_error());
        return 1;
    }
    kimi_request *request = kimi_request_new("generate");
    kimi_add_message(request, "user", argv[1]);
    kimi_set_bool(request, "thinking", false);
    kimi_set_int(request, "max_tokens", 200);

    kimi_reply *done = NULL;
    int r = kimi_call(client, request, print_piece, stdout, &done);
    if (r < 0)
        fprintf(stderr, "%s\n", kimi_last_error());
    else
        printf("\n(%d tokens)\n", (int)kimi_get_int(done, "usage.generated"));

    kimi_reply_free(done);
    kimi_request_free(request);
    kimi_close(client);
    return r < 0;
}
