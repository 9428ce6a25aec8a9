/* processor.c - what this machine's processor offers. */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/files.h"
#include "base/numbers.h"
#include "kernels/cpu/cpu.h"

const char *kn_isa_name(kn_isa isa) {
    static const char *const names[KN_ISA_COUNT] = {"scalar", "avx2", "avx512"};
    return names[isa];
}

kn_isa kn_cpu_best_isa(void) {
#ifdef __x86_64__
    /* Every processor with AVX2 has F16C, which clang 14 cannot ask about. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return KN_SCALAR;
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                  __builtin_cpu_supports("avx512vnni");
    return avx512 ? KN_AVX512 : KN_AVX2;
#else
    return KN_SCALAR;
#endif
}

/* A core goes by the first of its hardware threads. */
static size_t core_of(size_t thread) {
    char path[96];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%zu/topology/thread_siblings_list", thread);
    KD_AUTO_BUFFER siblings = {0};
    return kd_read_file(path, KD_KIB, &siblings, NULL) == 0 ? strtoul(siblings.data, NULL, 10) : thread;
}

size_t kn_cpu_default_threads(void) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) < 0)
        return (size_t)sysconf(_SC_NPROCESSORS_ONLN);
    CPU_ZERO(&cores);
    for (size_t thread = 0; thread < CPU_SETSIZE; thread++) {
        if (!CPU_ISSET(thread, &allowed))
            continue;
        size_t core = core_of(thread);
        CPU_SET(core, &cores);
    }
    return (size_t)CPU_COUNT(&cores);
}
