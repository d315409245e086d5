// Include this before any of CUTLASS, which reads the macro.
#pragma once

// Its kernels then wait for their predecessor themselves, and may start early like ours.
#define CUTLASS_ENABLE_GDC_FOR_SM90

#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <stdexcept>
#include <string>

#include "dense_gemm/cutlass_sm90.h"

namespace trtstack::cuda::sm90 {

struct Launcher {
  template <typename Gemm>
  static void run(const typename Gemm::Kernel::Arguments& arguments, cudaStream_t stream) {
    Gemm::require_implementable(arguments);
    cutlass::gemm::device::GemmUniversalAdapter<typename Gemm::Kernel> gemm;
    const cutlass::Status status =
        gemm.run(arguments, /*workspace=*/nullptr, stream, nullptr, /*launch_with_pdl=*/true);
    if (status == cutlass::Status::kSuccess) return;
    throw std::runtime_error(std::string("CUDA failed while launching a CUTLASS kernel: ") +
                             cutlassGetStatusString(status));
  }
};

}  // namespace trtstack::cuda::sm90
