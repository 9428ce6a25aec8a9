/* cpu.h - the CPU back end. */
#pragma once

#include "kernels/kernels.h"

typedef enum kn_isa { KN_SCALAR, KN_AVX2, KN_AVX512, KN_ISA_COUNT } kn_isa;

const char *kn_isa_name(kn_isa isa);

/* The widest set that this processor runs. KN_AVX2 includes FMA and F16C; KN_AVX512 is F, BW, DQ, VL and VNNI. */
kn_isa kn_cpu_best_isa(void);

bool kn_cpu_runs(kn_isa isa);

/* One for each physical core that the process may use. */
size_t kn_cpu_default_threads(void);

/* `threads` counts the calling thread. Release with kn_close. */
int kn_cpu_open(kn_isa isa, size_t threads, kn_backend **out, kd_error *err);
