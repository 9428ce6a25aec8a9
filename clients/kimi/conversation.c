#include "clients/kimi/conversation.h"

#include <string.h>

#include "clients/kimi/daemon.h"
#include "clients/kimi/output.h"

kimi_request *session_request(const char *op, const char *session) {
    kimi_request *request = kimi_request_new(op);
    kimi_set_text(request, "session", session);
    return request;
}

static kimi_request *log_request(const char *session, bool with_images) {
    kimi_request *request = session_request("session.get", session);
    kimi_set_bool(request, "image_data", with_images);
    return request;
}

int open_session(const invocation *call, const char *name, kimi_reply **state, kd_error *err) {
    KD_AUTO(kimi_request) *get = log_request(name, false);
    int r = name ? call_daemon(call, get, state, err) : KIMI_NOT_FOUND;
    if (r != KIMI_NOT_FOUND)
        return r;
    KD_AUTO(kimi_request) *create = kimi_request_new("session.create");
    kimi_set_text(create, "name", name);
    return call_daemon(call, create, state, err);
}

int read_session(const invocation *call, const char *session, bool with_images, json_t **pages, kd_error *err) {
    KD_AUTO(kimi_request) *request = log_request(session, with_images);
    return call_for_pages(call, request, pages, err);
}

const char *session_label(const kimi_reply *state) {
    return kimi_get_text(state, "name") ?: kimi_get_text(state, "session");
}

bool is_from_user(const json_t *message) {
    return strcmp(text_member(message, "role"), "user") == 0;
}

static void print_lines(style look, const json_t *string) {
    size_t size = json_string_length(string);
    print_text(stdout, look, json_string_value(string), size);
    if (size > 0 && json_string_value(string)[size - 1] != '\n')
        putchar('\n');
}

void print_message(const json_t *message, bool with_thinking) {
    if (with_thinking)
        print_lines(DIM, json_object_get(message, "reasoning_content"));
    const json_t *content = json_object_get(message, "content"), *item;
    print_lines(PLAIN, content);
    size_t i;
    json_array_foreach (content, i, item) {
        if (json_object_get(item, "text"))
            print_lines(PLAIN, json_object_get(item, "text"));
        else
            print_styled(stdout, DIM, "[%s]\n", text_member(item, "type"));
    }
    json_array_foreach (json_object_get(message, "tool_calls"), i, item) {
        const json_t *function = json_object_get(item, "function");
        print_styled(stdout, DIM, "[calls %s %s]\n", text_member(function, "name"), text_member(function, "arguments"));
    }
}
