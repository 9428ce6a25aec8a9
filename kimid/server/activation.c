#include "kimid/server/activation.h"

#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <systemd/sd-daemon.h>

/* One socket unit gives all its sockets the same name, so they are told apart by type. */
static int take_socket(listeners *l, int fd, kd_error *err) {
    int *place = sd_is_socket_unix(fd, SOCK_STREAM, 1, NULL, 0) > 0      ? &l->main
                 : sd_is_socket_unix(fd, SOCK_SEQPACKET, 1, NULL, 0) > 0 ? &l->side
                                                                         : NULL;
    if (!place || *place >= 0)
        return kd_fail(err, -EINVAL,
                       "cannot use inherited descriptor %d: expected one listening Unix stream socket, and at most "
                       "one of sequential packets",
                       fd);
    *place = fd;
    return fcntl(fd, F_SETFL, O_NONBLOCK) < 0 ? kd_fail_errno(err, "inherited descriptor %d", fd) : 0;
}

static int find_path(listeners *l, kd_error *err) {
    struct sockaddr_un address = {0};
    if (getsockname(l->main, (struct sockaddr *)&address, &(socklen_t){sizeof address}) < 0 || !*address.sun_path)
        return kd_fail(err, -EINVAL, "no inherited stream socket is a file, whose permissions say who may connect");
    l->path = strndup(address.sun_path, sizeof address.sun_path);
    return l->path ? 0 : kd_no_memory(err);
}

int activation_inherit(listeners **out, kd_error *err) {
    int count = sd_listen_fds(0);
    if (count <= 0)
        return count == 0 ? 0 : kd_fail(err, count, "cannot take the sockets of $LISTEN_FDS: %s", strerror(-count));
    KD_AUTO(listeners) *l = malloc(sizeof *l);
    if (!l)
        return kd_no_memory(err);
    *l = (listeners){.main = -1, .side = -1, .lock = -1};
    for (int i = 0; i < count; i++)
        KD_TRY(take_socket(l, SD_LISTEN_FDS_START + i, err));
    KD_TRY(find_path(l, err));
    *out = KD_MOVE(l);
    return 1;
}
