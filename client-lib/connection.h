/* connection.h - one connection to one daemon. It is never mended: ZeroMQ would reconnect unnoticed and leave requests
 * waiting for ever, so that is turned off, and a monitor reports the loss. */
#pragma once

#include "client-lib/reply.h"

typedef struct connection {
    void *context, *socket, *monitor; /* ZeroMQ's */
    int poller;                       /* an epoll set of the sockets' descriptors, which only signal changes */
    pid_t pid;
    bool is_lost;
    size_t frame_bytes;
    sharing *shared; /* NULL if the daemon has no shared memory */
} connection;

/* Connects and exchanges `hello`, under the id given. A NULL path means the default. */
int connection_open(const char *path, uint64_t hello_id, double deadline, connection **out, kd_error *err);
void connection_free(connection *c);
KD_DEFINE_AUTO(connection, connection_free)

/* Takes the writer's bytes. Never waits. */
int connection_send(connection *c, ipc_writer *w, kd_error *err);
/* Returns 1 with a reply, 0 when none waits, or a failure that ends the connection. Replies that arrived before the
 * daemon left come first. */
int connection_receive(connection *c, kimi_reply **out, kd_error *err);

bool connection_is_lost(connection *c);
/* Whether connection_receive has work. After a false, and until the next call here, `poller` shows any news. */
bool connection_has_news(connection *c);
