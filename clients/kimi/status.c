/* status.c - the daemon's counters are for people and may change, so they are shown by their names, whatever those are.
 */
#include <inttypes.h>
#include <string.h>

#include "base/buffer.h"
#include "base/size_text.h"
#include "clients/kimi/daemon.h"
#include "clients/kimi/output.h"

#define LABEL_WIDTH 9
#define LINE_WIDTH 79

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

/* "dense_bytes" becomes "dense 1.5 GiB". */
static void describe(const char *key, const kimi_value *value, kd_buffer *out) {
    bool is_size = ends_with(key, "bytes");
    size_t words = strlen(key) - (is_size ? strlen("bytes") : 0);
    for (size_t i = 0; i < words; i++)
        kd_buffer_append(out, key[i] == '_' ? " " : key + i, 1);
    kd_buffer_append_text(out, is_size ? "" : " ");
    if (is_size)
        kd_buffer_append_text(out, kd_size_format((size_t)kimi_value_number(value)).text);
    else if (kimi_value_get_type(value) == KIMI_NUMBER)
        kd_buffer_printf(out, "%.*f", kimi_value_number(value) < 100 ? 2 : 0, kimi_value_number(value));
    else if (kimi_value_get_type(value) == KIMI_TEXT)
        kd_buffer_append_text(out, kimi_value_text(value, NULL));
    else {
        KD_AUTO_FREE char *json = kimi_value_json(value);
        kd_buffer_append_text(out, json ? json : "?");
    }
}

static void print_label(const char *label) {
    print_styled(stdout, BOLD, "%-*s", LABEL_WIDTH, label);
}

static void print_group(const char *name, const kimi_value *group) {
    print_label(name);
    size_t column = LABEL_WIDTH;
    for (size_t i = 0; i < kimi_value_count(group); i++) {
        KD_AUTO_BUFFER item = {0};
        describe(kimi_value_key(group, i), kimi_value_at(group, i), &item);
        if (i > 0 && column + item.size + 2 > LINE_WIDTH)
            column = printf(",\n%*s", LABEL_WIDTH, "") - 2;
        else if (i > 0)
            column += printf(", ");
        print_text(stdout, PLAIN, item.data, item.size);
        column += item.size;
    }
    putchar('\n');
}

static const char *text_of(const kimi_reply *status, const char *path) {
    return kimi_get_text(status, path) ?: "?";
}

static void print_heading(const kimi_reply *status) {
    print_label("daemon");
    print_styled(stdout, PLAIN, "kimid %s, %s, up %s\n", text_of(status, "version"), text_of(status, "state"),
                 format_duration(kimi_get_number(status, "uptime")).text);
    print_label("model");
    double total = kimi_get_number(status, "progress.total");
    if (kimi_get(status, "quant"))
        print_styled(stdout, PLAIN, "%s (%s), quant %s, on %s\n", text_of(status, "model"),
                     text_of(status, "model_type"), text_of(status, "quant"), text_of(status, "backend"));
    else
        print_styled(stdout, PLAIN, "%s, %s: %.0f%%\n", text_of(status, "model"), text_of(status, "progress.stage"),
                     total > 0 ? 100 * kimi_get_number(status, "progress.done") / total : 0);
}

static int run_status(const invocation *call, kd_error *err) {
    KD_AUTO(kimi_reply) *status = NULL;
    KD_TRY(call_operation(call, "status", &status, err));
    if (call->json)
        return print_reply(status, err);
    print_heading(status);
    const kimi_value *fields = kimi_get(status, "");
    for (size_t i = 0; i < kimi_value_count(fields); i++) {
        const char *name = kimi_value_key(fields, i);
        if (kimi_value_get_type(kimi_value_at(fields, i)) == KIMI_MAP && strcmp(name, "progress") != 0)
            print_group(name, kimi_value_at(fields, i));
    }
    return 0;
}

const command status_command = {
    .name = "status",
    .operands = "",
    .summary = "Show the daemon's model, memory, queues and speeds",
    .run = run_status,
};
