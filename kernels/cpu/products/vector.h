/* vector.h - what the vector kernels of one instruction set share. */
#pragma once

#include "kernels/cpu/products/tile.h"
#include "kernels/cpu/simd.h"

void KN_VARIANT(kn_quantize_span)(kn_q8_span out, const float *x);
void KN_VARIANT(kn_activate)(float *gate, const float *up, size_t count, kn_activation activation);
