#include <criterion/criterion.h>
#include <string.h>
#include <sys/stat.h>

#include "base/cleanup.h"
#include "ipc/protocol.h"
#include "tests/support/scratch.h"

TestSuite(protocol, .fini = scratch_remove);

Test(protocol, codes_have_their_names) {
    cr_expect_str_eq(ipc_code_name(-ESTALE), "conflict");
    cr_expect_str_eq(ipc_code_name(-ENOSPC), "internal");
    cr_expect_eq(ipc_code_errno("too_large", 9), -E2BIG);
    cr_expect_eq(ipc_code_errno("too_large", 3), -EIO);
}

Test(protocol, the_environment_names_the_sockets) {
    setenv("XDG_RUNTIME_DIR", "/run/user/7", 1);
    setenv("KIMI_SOCKET", "/somewhere/else", 1);
    KD_AUTO_FREE char *own = ipc_user_socket(), *chosen = ipc_default_socket();
    cr_expect_str_eq(own, "/run/user/7/kimid/kimid.sock");
    cr_expect_str_eq(chosen, "/somewhere/else");
}

Test(protocol, a_folder_that_others_may_write_is_not_private) {
    cr_expect(ipc_is_private_folder(scratch_path("socket")));
    chmod(scratch_folder(), 0777);
    cr_expect_not(ipc_is_private_folder(scratch_path("socket")));
}

Test(protocol, a_long_path_is_refused_not_cut) {
    char path[109] = {0};
    struct sockaddr_un address;
    memset(path, 'x', 107);
    cr_expect_eq(ipc_socket_address(path, &address, NULL), 0);
    path[107] = 'x';
    cr_expect_eq(ipc_socket_address(path, &address, NULL), -ENAMETOOLONG);
}
