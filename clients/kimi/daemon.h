/* daemon.h - libkimi's calls as commands want them: with failures in a kd_error, and answers as JSON. */
#pragma once

#include <jansson.h>

#include "clients/kimi/command.h"

/* The caller frees *done; `done` may be NULL. */
int call_daemon(const invocation *call, const kimi_request *request, kimi_reply **done, kd_error *err);
/* For an operation without fields. */
int call_operation(const invocation *call, const char *op, kimi_reply **done, kd_error *err);
/* Follows `cursor` to the end, and gives an array with each page as reply_json has it. */
int call_for_pages(const invocation *call, kimi_request *request, json_t **pages, kd_error *err);
/* The arrays named `key` of all pages, joined; NULL without memory. */
json_t *join_pages(const json_t *pages, const char *key);

/* Gives the `hello` of a daemon that is ready, showing its progress while it loads. */
int wait_until_ready(const invocation *call, kimi_reply **hello, kd_error *err);
bool has_feature(const kimi_reply *hello, const char *name);

/* A reply's fields, less `id` and `type`; NULL without memory. */
json_t *reply_json(const kimi_reply *reply);
int set_from_json(kimi_request *request, const char *path, const json_t *json, kd_error *err);

/* A string member, or "". */
const char *text_member(const json_t *object, const char *key);
/* A number member, or 0. */
long long number_member(const json_t *object, const char *key);
