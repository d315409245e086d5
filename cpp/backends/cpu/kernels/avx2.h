// The kernels for AVX2 with FMA and F16C. KernelSet says what each does.
//
// Their files are compiled with those instructions on, so they must define nothing that the linker
// could share with other files: no standard-library templates, and helpers in unnamed namespaces.
#pragma once

#include "backends/cpu/kernels/kernel_set.h"

namespace trtstack::cpu::avx2 {

void quantize(const float* x, int num_blocks, ActivationBlock* blocks);
void multiply_integers(const IntegerProduct& product);
void multiply_floats(const FloatProduct& product);
void activate(Activation activation, bool gated, const float* y, int count, float* output);
float maximum(const float* x, int count);
float exponentiate(const float* x, int count, float shift, float* output);

}  // namespace trtstack::cpu::avx2
