/* peer.h - a scripted daemon on a thread, for what the real one will not do on demand. Its operations:
 *     echo      `done` has the request as `request`, the frame's `frame_bytes`, and the `shared_bytes` attached
 *     eval      `count` events, each with a page of `data` filled with its number, then `done`
 *     hang      one event, then nothing until it is cancelled
 *     garbage   a reply that is not msgpack
 * `echo` also tells how many `cancels` have come. */
#pragma once

#include <kimi.h>

#include "base/cleanup.h"

#define PEER_FRAME_BYTES (1 << 20)

KD_DEFINE_AUTO(kimi_request, kimi_request_free)
KD_DEFINE_AUTO(kimi_reply, kimi_reply_free)

/* Open between peer_set_up and peer_tear_down, which suit a suite's .init and .fini. */
extern kimi_client *client;
void peer_set_up(void);
void peer_tear_down(void);

void peer_start(bool with_shm);
void peer_stop(void);

/* The `done` of a request that must succeed. */
kimi_reply *call_ok(const kimi_request *request);
kimi_reply *next_reply(void);
