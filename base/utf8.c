#include "base/utf8.h"

kd_character kd_utf8_read_multibyte(kd_slice text) {
    const uint8_t *bytes = (const uint8_t *)text.data;
    uint8_t lead = bytes[0];
    if (lead < 0xc2 || lead > 0xf4)
        return (kd_character){KD_UTF8_ILL_FORMED, 1};
    uint32_t size = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    uint32_t code = lead & (0x7f >> size);
    /* The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF. */
    uint8_t least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    for (uint32_t i = 1; i < size; i++, least = 0x80, most = 0xbf) {
        if (i == text.size)
            return (kd_character){KD_UTF8_UNFINISHED, i};
        if (bytes[i] < least || bytes[i] > most)
            return (kd_character){KD_UTF8_ILL_FORMED, i};
        code = code << 6 | (bytes[i] & 0x3f);
    }
    return (kd_character){code, size};
}

size_t kd_utf8_valid_size(kd_slice text) {
    size_t size = 0;
    while (size < text.size) {
        kd_character c = kd_utf8_read(kd_slice_from(text, size));
        if (c.code >= KD_CODE_POINTS)
            break;
        size += c.size;
    }
    return size;
}

void kd_utf8_append(kd_buffer *out, uint32_t code) {
    static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
    size_t last = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    uint8_t bytes[4];
    for (size_t i = last; i > 0; i--, code >>= 6)
        bytes[i] = 0x80 | (code & 0x3f);
    bytes[0] = leads[last] | code;
    kd_buffer_append(out, bytes, last + 1);
}

size_t kd_utf8_repair(kd_buffer *out, kd_slice bytes, bool more_follows) {
    for (size_t taken = 0;;) {
        size_t valid = kd_utf8_valid_size(kd_slice_from(bytes, taken));
        kd_buffer_append(out, bytes.data + taken, valid);
        taken += valid;
        if (taken == bytes.size)
            return taken;
        kd_character fault = kd_utf8_read(kd_slice_from(bytes, taken));
        if (fault.code == KD_UTF8_UNFINISHED && more_follows)
            return taken;
        kd_utf8_append(out, KD_REPLACEMENT_CHARACTER);
        taken += fault.size;
    }
}
