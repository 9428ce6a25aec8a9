#include "client-lib/failure.h"

#include "client-lib/include/kimi.h"
#include "ipc/protocol.h"

kd_error *thread_error(void) {
    static _Thread_local kd_error last;
    return &last;
}

const char *kimi_last_error(void) {
    return thread_error()->message;
}

const char *kimi_code_name(int code) {
    switch (code) {
    case KIMI_OK:
        return "ok";
    case KIMI_UNAVAILABLE:
        return "unavailable";
    case KIMI_DENIED:
        return "denied";
    case KIMI_DISCONNECTED:
        return "disconnected";
    case KIMI_TIMEOUT:
        return "timeout";
    case KIMI_NO_MEMORY:
        return "no_memory";
    default:
        return ipc_code_name(code);
    }
}

const char *kimi_version(void) {
    return KIMID_VERSION;
}
