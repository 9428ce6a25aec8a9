/* files.h - whole-file and whole-range I/O. Messages name the path. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

/* Appends the file to `out`. One of more than `limit` bytes gives -E2BIG. */
int kd_read_file(const char *path, size_t limit, kd_buffer *out, kd_error *err);
/* The same for a text file, less its byte order mark. */
int kd_read_text_file(const char *path, size_t limit, kd_buffer *out, kd_error *err);

/* These return 0 or a negative errno; a file that ends early gives -ENODATA. */
int kd_read_at(int fd, void *bytes, size_t size, uint64_t offset);
int kd_write_at(int fd, const void *bytes, size_t size, uint64_t offset);

/* mkdir -p, with mode 0700. */
int kd_make_folders(const char *path, kd_error *err);

/* "folder/name", for the caller to free; NULL without memory. */
char *kd_join_path(const char *folder, const char *name);
