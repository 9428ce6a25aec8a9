/* products.h - the CPU's operations on weight matrices; kernels.h says what they compute. */
#pragma once

#include "kernels/kernels.h"

void kn_cpu_quantize(kn_backend *backend, kn_rows out, const float *x);
void kn_cpu_matmul(kn_backend *backend, kn_rows input, const kn_product *products, size_t count);
void kn_cpu_mlp(kn_backend *backend, const kn_mlp *mlp);
