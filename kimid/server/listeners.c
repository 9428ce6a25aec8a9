#include "kimid/server/listeners.h"

#include <fcntl.h>
#include <grp.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "base/files.h"
#include "base/log.h"
#include "ipc/protocol.h"
#include "ipc/shm.h"

#define LOCK_SUFFIX ".lock"
#define NO_GROUP ((gid_t)-1)

typedef struct sibling {
    char path[sizeof(struct sockaddr_un) + 16];
} sibling;

static sibling sibling_of(const char *path, const char *suffix) {
    sibling s;
    snprintf(s.path, sizeof s.path, "%s%s", path, suffix);
    return s;
}

static int make_folder(const char *path, bool is_default, kd_error *err) {
    sibling copy = sibling_of(path, "");
    KD_TRY(kd_make_folders(dirname(copy.path), err));
    if (is_default && !ipc_is_private_folder(path))
        return kd_fail(err, -EACCES, "%s: its folder is not this user's alone; choose another with --socket", path);
    return 0;
}

static int in_use(const char *path, kd_error *err) {
    return kd_fail(err, -EADDRINUSE, "%s is in use by a running daemon; give this one its own --socket", path);
}

/* The lock file stays behind: removing it would let two daemons lock two files of one name. */
static int take_lock(listeners *l, kd_error *err) {
    sibling name = sibling_of(l->path, LOCK_SUFFIX);
    l->lock = open(name.path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (l->lock >= 0 && flock(l->lock, LOCK_EX | LOCK_NB) == 0)
        return 0;
    return errno == EWOULDBLOCK ? in_use(l->path, err) : kd_fail_errno(err, "%s", name.path);
}

static int remove_stale(const char *path, int type, kd_error *err) {
    struct stat status;
    if (lstat(path, &status) < 0)
        return 0;
    if (!S_ISSOCK(status.st_mode))
        return kd_fail(err, -EEXIST, "%s exists, and is not a socket", path);
    KD_AUTO_CLOSE int live = ipc_connect(path, type, NULL);
    if (live != -ECONNREFUSED)
        return in_use(path, err);
    return unlink(path) == 0 ? 0 : kd_fail_errno(err, "%s", path);
}

/* Nobody can connect before `listen`, so the permissions are never too wide. */
static int listen_at(const char *path, int type, gid_t group, int *out, kd_error *err) {
    struct sockaddr_un address;
    KD_TRY(ipc_socket_address(path, &address, err));
    KD_TRY(remove_stale(path, type, err));
    *out = socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (*out < 0 || bind(*out, (struct sockaddr *)&address, sizeof address) < 0 || lchown(path, (uid_t)-1, group) < 0 ||
        chmod(path, group == NO_GROUP ? 0600 : 0660) < 0 || listen(*out, SOMAXCONN) < 0)
        return kd_fail_errno(err, "cannot listen at %s", path);
    return 0;
}

static int listen_at_both(listeners *l, gid_t group, kd_error *err) {
    KD_TRY(listen_at(l->path, SOCK_STREAM, group, &l->main, err));
    l->made_files = true;
    sibling side = sibling_of(l->path, IPC_SHM_SUFFIX);
    struct sockaddr_un address;
    if (ipc_socket_address(side.path, &address, NULL) == 0)
        return listen_at(side.path, SOCK_SEQPACKET, group, &l->side, err);
    kd_log(KD_WARNING, "no shared memory: the path %s is too long for a socket", side.path);
    return 0;
}

int listeners_open(const char *path, const char *group, listeners **out, kd_error *err) {
    const struct group *members = group ? getgrnam(group) : NULL;
    if (group && !members)
        return kd_fail(err, -EINVAL, "--socket-group: there is no group \"%s\"", group);
    KD_AUTO(listeners) *l = malloc(sizeof *l);
    if (!l)
        return kd_no_memory(err);
    *l = (listeners){.main = -1, .side = -1, .lock = -1, .path = path ? strdup(path) : ipc_user_socket()};
    if (!l->path)
        return kd_no_memory(err);
    struct sockaddr_un address;
    KD_TRY(ipc_socket_address(l->path, &address, err));
    KD_TRY(make_folder(l->path, !path, err));
    KD_TRY(take_lock(l, err));
    KD_TRY(listen_at_both(l, members ? members->gr_gid : NO_GROUP, err));
    *out = KD_MOVE(l);
    return 0;
}

void listeners_close(listeners *l) {
    if (!l)
        return;
    if (l->made_files) {
        unlink(l->path);
        if (l->side >= 0)
            unlink(sibling_of(l->path, IPC_SHM_SUFFIX).path);
    }
    kd_auto_close(&l->main);
    kd_auto_close(&l->side);
    kd_auto_close(&l->lock);
    free(l->path);
    free(l);
}
