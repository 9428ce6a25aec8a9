/* golden.h - the tensors that Moonshot's own code computed for a tiny checkpoint. Link jansson. */
#pragma once

#include <criterion/criterion.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>

#include "base/files.h"
#include "base/numbers.h"

/* The values, F32 or I32, of one tensor of FIXTURES/checkpoint/golden.safetensors, for the caller to free. */
static inline void *golden_read(const char *checkpoint, const char *tensor, size_t *count) {
    char path[1024];
    snprintf(path, sizeof path, "%s/%s/golden.safetensors", FIXTURES, checkpoint);
    KD_AUTO_BUFFER file = {0};
    cr_assert_eq(kd_read_file(path, KD_GIB, &file, NULL), 0, "%s", path);
    uint64_t header_size;
    memcpy(&header_size, file.data, sizeof header_size);
    json_auto_t *header = json_loadb(file.data + sizeof header_size, header_size, 0, NULL);
    json_int_t start, end;
    cr_assert_eq(json_unpack(header, "{s:{s:[II]}}", tensor, "data_offsets", &start, &end), 0, "%s", tensor);
    *count = (end - start) / 4;
    return memcpy(malloc(end - start), file.data + sizeof header_size + header_size + start, end - start);
}
