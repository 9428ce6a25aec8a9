/* Shared memory both ways: draws frames in a buffer that the daemon reads, and looks at each frame's hidden state where
 * the daemon wrote it. The model must be one that sees. */
#include <kimi.h>
#include <stdio.h>

enum { WIDTH = 64, HEIGHT = 48, FRAMES = 3 };

static void draw(unsigned char *pixel, int frame) {
    for (int y = 0; y < HEIGHT; y++)
        for (int x = 0; x < WIDTH; x++) {
            *pixel++ = 4 * x;
            *pixel++ = 5 * y;
            *pixel++ = 100 * frame;
        }
}

static bool print_state(const kimi_reply *event, void *frame) {
    size_t count;
    const float *state = kimi_value_floats(kimi_get(event, "data"), &count);
    if (count > 0)
        printf("frame %d: %zu values, the first is %.9g\n", *(int *)frame, count, state[0]);
    return true;
}

static int look(kimi_client *client, kimi_buffer *buffer) {
    kimi_request *request = kimi_request_new("eval");
    kimi_add_message(request, "user", "What is this?");
    kimi_add_frame(request, buffer, 0, WIDTH, HEIGHT);
    kimi_set_text(request, "output", "hidden");
    int r = 0;
    for (int frame = 0; frame < FRAMES && r == 0; frame++) {
        draw(kimi_buffer_data(buffer), frame);
        r = kimi_call(client, request, print_state, &frame, NULL);
    }
    kimi_request_free(request);
    return r;
}

int main(void) {
    kimi_client *client = NULL;
    kimi_buffer *buffer = NULL;
    bool failed =
        kimi_open(NULL, &client) < 0 || kimi_buffer_new(WIDTH * HEIGHT * 3, &buffer) < 0 || look(client, buffer) < 0;
    if (failed)
        fprintf(stderr, "%s\n", kimi_last_error());
    kimi_buffer_free(buffer);
    kimi_close(client);
    return failed;
}
