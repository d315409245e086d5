// The kernels for AVX2 with FMA and F16C. KernelSet says what each does.
//
// Their files are compiled with those instructions on. So they use no inline function or template
// that other files use too, the standard library's included: the linker might keep the AVX2 copy.
#pragma once

#include "backends/cpu/kernels/kernel_set.h"

namespace trtstack::cpu::avx2 {

void quantize(const float* x, int num_blocks, ActivationBlock* blocks);
void multiply_integers(const IntegerProduct& product);
void multiply_floats(const FloatProduct& product);
void activate(Activation activation, bool gated, const float* y, int count, float* output);
void soft_cap(float* x, int count, float cap);
float maximum(const float* x, int count);
float exponentiate(const float* x, int count, float shift, float* output);

}  // namespace trtstack::cpu::avx2
