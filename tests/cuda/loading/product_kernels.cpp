// Has the linker take these operations' kernels, and CUTLASS's among them.
#include "dense_gemm/dense_gemm.h"
#include "sampling/sampling.h"
#include "weight_only_gemm/weight_only_gemm.h"

namespace trtstack::cuda::test {

[[gnu::used]] constexpr auto* kDense = &dense_gemm;
[[gnu::used]] constexpr auto* kWeightOnly = &weight_only_gemm;
[[gnu::used]] constexpr auto* kSample = &sample;

}  // namespace trtstack::cuda::test
