#include "clients/kimi/answer.h"

#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/signalfd.h>

#include "base/buffer.h"
#include "clients/kimi/output.h"

#define REDRAW_MILLISECONDS 500

const option_spec answer_options[] = {
    {"system", 0, OPTION_TEXT, "TEXT", NULL, "the system prompt of a new conversation"},
    {"max-tokens", 'n', OPTION_COUNT, "N", "max_tokens", "the most tokens in an answer, thinking included"},
    {"temperature", 't', OPTION_NUMBER, "X", "temperature", "0 always takes the likeliest token (default 1)"},
    {"top-p", 0, OPTION_NUMBER, "X", "top_p", "draw from the likeliest tokens that add up to X"},
    {"top-k", 0, OPTION_COUNT, "N", "top_k", "draw from the N likeliest tokens"},
    {"min-p", 0, OPTION_NUMBER, "X", "min_p", "leave out tokens under X times the likeliest"},
    {"seed", 0, OPTION_COUNT, "N", "seed", "the same seed gives the same answer"},
    {"stop", 0, OPTION_TEXT, "TEXT", "stop[]", "end the answer at this text; may be repeated"},
    {"no-thinking", 0, OPTION_OFF, NULL, "thinking", "answer without thinking first"},
    {"thinking-effort", 0, OPTION_TEXT, "E", "thinking_effort", "low, medium, high or max"},
    {"thinking-budget", 0, OPTION_COUNT, "N", "thinking_budget", "close the thinking after N tokens"},
    {"hide-thinking", 0, OPTION_ON, NULL, NULL, "think, but show only the response"},
    {0},
};

typedef enum part { NOTHING, THINKING, RESPONSE } part;

typedef struct display {
    bool shows_thinking, shows_response;
    bool has_tokens, is_line_open;
    part current;
    double done, total; /* of the prompt */
    progress_bar bar;
} display;

static void end_line(display *d) {
    progress_clear(&d->bar);
    if (d->is_line_open)
        print_styled(d->current == THINKING ? stderr : stdout, PLAIN, "\n");
    d->is_line_open = false;
}

static void show_piece(display *d, part kind, const kimi_value *piece) {
    size_t size;
    const char *text = kimi_value_text(piece, &size);
    if (size == 0)
        return;
    if (kind != d->current) {
        end_line(d);
        if (kind == THINKING || d->current == THINKING)
            print_note("%s", kind == THINKING ? "Thinking:" : "");
        d->current = kind;
    }
    print_text(kind == THINKING ? stderr : stdout, kind == THINKING ? DIM : PLAIN, text, size);
    d->is_line_open = text[size - 1] != '\n';
}

static void show_progress(display *d) {
    char label[64];
    snprintf(label, sizeof label, "Reading the prompt: %.0f of %.0f", d->done, d->total);
    if (!d->has_tokens)
        progress_show(&d->bar, d->total > 0 ? label : "Reading the prompt", d->done, d->total);
}

static void show_event(display *d, const kimi_reply *event) {
    if (kimi_get(event, "progress")) {
        d->done = kimi_get_number(event, "progress.done");
        d->total = kimi_get_number(event, "progress.total");
    } else {
        d->has_tokens = true;
        progress_clear(&d->bar);
    }
    if (d->shows_thinking)
        show_piece(d, THINKING, kimi_get(event, "reasoning"));
    if (d->shows_response)
        show_piece(d, RESPONSE, kimi_get(event, "text"));
}

/* While it stands, Ctrl-C makes `fd` readable instead of running a handler. */
typedef struct interrupt_trap {
    int fd;
    sigset_t old_mask;
} interrupt_trap;

static interrupt_trap trap_interrupts(void) {
    interrupt_trap trap;
    sigset_t interrupt;
    sigemptyset(&interrupt);
    sigaddset(&interrupt, SIGINT);
    sigprocmask(SIG_BLOCK, &interrupt, &trap.old_mask);
    trap.fd = signalfd(-1, &interrupt, SFD_CLOEXEC | SFD_NONBLOCK);
    return trap;
}

static bool take_interrupt(const interrupt_trap *trap) {
    struct signalfd_siginfo info;
    return read(trap->fd, &info, sizeof info) > 0;
}

static void remove_trap(interrupt_trap *trap) {
    kd_auto_close(&trap->fd);
    sigprocmask(SIG_SETMASK, &trap->old_mask, NULL);
}

static int follow(kimi_client *client, uint64_t id, display *d, kimi_reply **last, kd_error *err) {
    KD_CLEANUP(remove_trap) interrupt_trap trap = trap_interrupts();
    if (trap.fd < 0)
        return kd_fail(err, -EIO, "cannot watch for Ctrl-C: %m");
    struct pollfd watched[] = {{kimi_fd(client), POLLIN, 0}, {trap.fd, POLLIN, 0}};
    for (bool is_stopping = false;;) {
        show_progress(d);
        if (poll(watched, 2, d->has_tokens ? -1 : REDRAW_MILLISECONDS) < 0)
            return -EINTR;
        if (watched[1].revents && take_interrupt(&trap)) {
            if (is_stopping || kimi_cancel(client, id, d->has_tokens) < 0)
                return -EINTR;
            is_stopping = true;
        }
        KD_AUTO(kimi_reply) *reply = NULL;
        int r = kimi_next(client, 0, &reply);
        if (r < 0)
            return kd_fail(err, r, "%s", kimi_last_error());
        if (r == 0 || kimi_reply_id(reply) != id)
            continue;
        int code = kimi_reply_code(reply);
        if (code < 0 && !(is_stopping && code == KIMI_CANCELLED))
            return kd_fail(err, code, "%s", kimi_get_text(reply, "message"));
        if (kimi_reply_get_type(reply) != KIMI_EVENT) {
            *last = KD_MOVE(reply);
            return 0;
        }
        show_event(d, reply);
        KD_TRY(flush_output(err));
    }
}

static void print_tool_calls(const kimi_reply *last) {
    const kimi_value *calls = kimi_get(last, "message.tool_calls");
    for (size_t i = 0; i < kimi_value_count(calls); i++) {
        const kimi_value *function = kimi_value_get(kimi_value_at(calls, i), "function");
        print_styled(stdout, PLAIN, "%s %s\n", kimi_value_text(kimi_value_get(function, "name"), NULL) ?: "",
                     kimi_value_text(kimi_value_get(function, "arguments"), NULL) ?: "");
    }
}

int show_answer(const invocation *call, kimi_request *request, bool thinking_wanted, kimi_reply **last, kd_error *err) {
    uint64_t id;
    apply_options(call, request);
    int r = kimi_submit(call->client, request, &id);
    if (r < 0)
        return kd_fail(err, r, "%s", kimi_last_error());
    display d = {.shows_thinking = thinking_wanted && !call->json && !find_option(call, "hide-thinking"),
                 .shows_response = !call->json};
    r = follow(call->client, id, &d, last, err);
    end_line(&d);
    KD_TRY(r);
    if (call->json)
        return print_reply(*last, err);
    print_tool_calls(*last);
    return 0;
}

static void append_count(kd_buffer *line, int64_t count, const char *what, double seconds) {
    kd_buffer_printf(line, ", %" PRId64 " %s", count, what);
    if (count > 0 && seconds > 0)
        kd_buffer_printf(line, " (%.*f/s)", count / seconds < 10 ? 2 : 0, count / seconds);
}

void print_usage(const kimi_reply *last) {
    if (!kimi_get(last, "usage"))
        return;
    KD_AUTO_BUFFER line = {0};
    int64_t generated = kimi_get_int(last, "usage.generated");
    kd_buffer_printf(&line, "%" PRId64 " reused", kimi_get_int(last, "usage.reused"));
    append_count(&line, kimi_get_int(last, "usage.computed"), "computed", kimi_get_number(last, "timing.prompt"));
    /* The first token's time belongs to the prompt. */
    double seconds = generated > 1 ? kimi_get_number(last, "timing.generate") * generated / (generated - 1) : 0;
    append_count(&line, generated, "generated", seconds);
    print_note("%s", kd_buffer_text(&line));
}

bool was_cut_short(const kimi_reply *last) {
    const char *finish = kimi_get_text(last, "finish");
    return finish && strcmp(finish, "length") == 0;
}
