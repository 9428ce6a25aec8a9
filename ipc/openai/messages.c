#include "ipc/openai/messages.h"

#include <sodium.h>
#include <strings.h>

/* One allocation holds every image, since decoded files are smaller than the text that they came in. */
typedef struct image_room {
    char *next;
    size_t size;
} image_room;

static int decode_data_url(kd_slice url, image_room *room, kd_slice *file, kd_error *err) {
    static const char scheme[] = "data:", encoding[] = ";base64,";
    if (strncasecmp(url.data, scheme, strlen(scheme)) != 0)
        return kd_fail(err, -ENOTSUP, "`image_url` must be a data: URL; nothing is fetched from elsewhere");
    const char *marker = strstr(url.data, encoding);
    if (!marker)
        return kd_fail(err, -EINVAL, "`image_url` must have the form data:image/png;base64,...");
    kd_slice text = kd_slice_from(url, (size_t)(marker - url.data) + strlen(encoding));
    size_t size;
    if (sodium_base642bin((unsigned char *)room->next, room->size, text.data, text.size, "= \r\n", &size, NULL,
                          sodium_base64_VARIANT_ORIGINAL_NO_PADDING) < 0)
        return kd_fail(err, -EINVAL, "`image_url` holds damaged base64");
    *file = (kd_slice){room->next, size};
    *room = (image_room){room->next + size, room->size - size};
    return 0;
}

static int rewrite_image(kd_json_doc *doc, kd_json *part, image_room *room, kd_error *err) {
    const kd_json *image = kd_json_get(part, "image_url"), *url = kd_json_get(image, "url") ?: image;
    if (!kd_json_is(url, KD_JSON_STRING))
        return kd_fail(err, -EINVAL, "`image_url` needs a `url`, and holds %s", kd_json_describe(url));
    kd_slice file;
    KD_TRY(decode_data_url(url->text, room, &file, err));
    *part = (kd_json){.kind = KD_JSON_OBJECT, .next = part->next};
    kd_json_put(doc, part, kd_slice_of("type"), kd_json_new_string(doc, kd_slice_of("image")));
    kd_json_put(doc, part, kd_slice_of("data"), kd_json_new_bytes(doc, file));
    return 0;
}

static int rewrite_message(kd_json_doc *doc, kd_json *message, image_room *room, kd_error *err) {
    kd_json *role = openai_member(message, "role"), *content = openai_member(message, "content");
    if (kd_json_is_text(role, "developer"))
        role->text = kd_slice_of("system");
    if (kd_json_get(message, "function_call"))
        return kd_fail(err, -ENOTSUP, "`function_call` is not supported; use `tool_calls`");
    for (kd_json *part = kd_json_is(content, KD_JSON_ARRAY) ? content->first : NULL; part; part = part->next)
        if (kd_json_is_text(kd_json_get(part, "type"), "image_url"))
            KD_TRY(rewrite_image(doc, part, room, err));
    return 0;
}

int openai_rewrite_messages(kd_json_doc *doc, kd_json *messages, openai_call *call, kd_error *err) {
    if (!kd_json_is(messages, KD_JSON_ARRAY) || !messages->first)
        return kd_fail(err, -EINVAL, "`messages` must be an array of at least one message");
    call->images = malloc(messages->source.size);
    if (!call->images)
        return kd_no_memory(err);
    image_room room = {call->images, messages->source.size};
    size_t index = 0;
    for (kd_json *message = messages->first; message; message = message->next, index++) {
        int r = rewrite_message(doc, message, &room, err);
        if (r < 0)
            return kd_fail(err, r, "messages[%zu]: %s", index, err->message);
    }
    return 0;
}
