#include "ipc/protocol.h"

#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "base/cleanup.h"

static const struct {
    int code;
    const char *name;
} codes[] = {
    {-EINVAL, "invalid"}, {-ENOENT, "not_found"}, {-E2BIG, "too_large"},     {-ENOTSUP, "unsupported"},
    {-EBUSY, "busy"},     {-ESTALE, "conflict"},  {-ECANCELED, "cancelled"},
};

const char *ipc_code_name(int code) {
    for (size_t i = 0; i < KD_LEN(codes); i++)
        if (codes[i].code == code)
            return codes[i].name;
    return "internal";
}

int ipc_code_errno(const char *name, size_t size) {
    for (size_t i = 0; i < KD_LEN(codes); i++)
        if (strlen(codes[i].name) == size && memcmp(codes[i].name, name, size) == 0)
            return codes[i].code;
    return -EIO;
}

char *ipc_user_socket(void) {
    const char *runtime = secure_getenv("XDG_RUNTIME_DIR");
    char *path;
    int length = runtime && runtime[0] == '/' ? asprintf(&path, "%s/kimid/kimid.sock", runtime)
                                              : asprintf(&path, "/tmp/kimid-%u/kimid.sock", geteuid());
    return length < 0 ? NULL : path;
}

bool ipc_is_private_folder(const char *path) {
    KD_AUTO_FREE char *copy = strdup(path);
    struct stat folder;
    return copy && lstat(dirname(copy), &folder) == 0 && S_ISDIR(folder.st_mode) && folder.st_uid == geteuid() &&
           !(folder.st_mode & (S_IWGRP | S_IWOTH));
}

/* A daemon that was killed leaves its socket file behind, so the file alone says nothing. */
static bool is_listening(const char *path) {
    KD_AUTO_CLOSE int fd = ipc_connect(path, SOCK_STREAM, NULL);
    return fd >= 0 || fd == -EAGAIN;
}

char *ipc_default_socket(void) {
    const char *chosen = secure_getenv("KIMI_SOCKET");
    if (chosen && chosen[0])
        return strdup(chosen);
    KD_AUTO_FREE char *own = ipc_user_socket();
    if (!own)
        return NULL;
    bool planted = access(own, F_OK) == 0 && !ipc_is_private_folder(own);
    if (planted || (access(IPC_SYSTEM_SOCKET, F_OK) == 0 && !is_listening(own)))
        return strdup(IPC_SYSTEM_SOCKET);
    return KD_MOVE(own);
}

int ipc_socket_address(const char *path, struct sockaddr_un *out, kd_error *err) {
    size_t length = strlen(path);
    if (length == 0)
        return kd_fail(err, -EINVAL, "the socket's path is empty");
    if (length >= sizeof out->sun_path)
        return kd_fail(err, -ENAMETOOLONG, "%s: a socket's path may have %zu bytes, this one has %zu", path,
                       sizeof out->sun_path - 1, length);
    *out = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(out->sun_path, path, length);
    return 0;
}

int ipc_connect(const char *path, int type, kd_error *err) {
    struct sockaddr_un address;
    KD_TRY(ipc_socket_address(path, &address, err));
    int fd = socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) == 0)
        return fd;
    int r = kd_fail_errno(err, "%s", path);
    kd_auto_close(&fd);
    return r;
}
