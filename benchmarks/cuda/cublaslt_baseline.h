#pragma once

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "common/gemm_problem.h"
#include "cuda/support/device_array.h"
#include "timing.h"

namespace trtstack::cuda::benchmark {

// cuBLASLt at its best: the fastest of the kernels that it suggests, free to cut k as it likes. In
// FP8 it has fast accumulation, and one scale for the whole product.
class CublasLtBaseline {
 public:
  // The output is float16 or float32. weight(call) gives each call its own.
  double microseconds(const GemmProblem& problem, bool fp8, int calls,
                      const std::function<const void*(int)>& weight) const {
    const auto operation =
        make(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
      require(cublasLtMatmulDescSetAttribute(operation.get(), name, &value, sizeof(value)));
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (fp8) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, std::int8_t{1});
    const cudaDataType type = fp8 ? CUDA_R_8F_E4M3 : CUDA_R_16F;
    const Layout a = layout(type, problem.k, problem.n);
    const Layout b = layout(type, problem.k, problem.rows);
    const Layout d =
        layout(problem.float32_output ? CUDA_R_32F : CUDA_R_16F, problem.n, problem.rows);

    const auto preference = make(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy);
    require(cublasLtMatmulPreferenceSetAttribute(preference.get(),
                                                 CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                 &kWorkspaceBytes, sizeof(kWorkspaceBytes)));
    std::array<cublasLtMatmulHeuristicResult_t, 3> suggestions{};
    int count = 0;
    require(cublasLtMatmulAlgoGetHeuristic(handle_.get(), operation.get(), a.get(), b.get(),
                                           d.get(), d.get(), preference.get(), suggestions.size(),
                                           suggestions.data(), &count));
    if (count == 0) throw std::runtime_error("cuBLASLt has no kernel for this product");

    const float alpha = fp8 ? 1e-4F : 1;
    const float beta = 0;
    double best = INFINITY;
    for (int i = 0; i < count; ++i) {
      best =
          std::min(best, microseconds_per_call(calls, [&](cudaStream_t stream, int call) {
                     require(cublasLtMatmul(handle_.get(), operation.get(), &alpha, weight(call),
                                            a.get(), problem.input, b.get(), &beta, problem.output,
                                            d.get(), problem.output, d.get(), &suggestions[i].algo,
                                            workspace_.data(), kWorkspaceBytes, stream));
                   }));
    }
    return best;
  }

 private:
  static constexpr std::size_t kWorkspaceBytes = 32 << 20;

  template <typename T>
  using Owned = std::unique_ptr<T, cublasStatus_t (*)(T*)>;
  using Layout = Owned<cublasLtMatrixLayoutOpaque_t>;

  static void require(cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    throw std::runtime_error(std::string("cuBLASLt failed: ") + cublasLtGetStatusString(status));
  }

  template <typename Create, typename T, typename... Arguments>
  static Owned<T> make(Create create, cublasStatus_t (*destroy)(T*), Arguments... arguments) {
    T* made = nullptr;
    require(create(&made, arguments...));
    return {made, destroy};
  }

  static Layout layout(cudaDataType type, int width, int count) {
    return make(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, type, width, count, width);
  }

  Owned<cublasLtContext> handle_ = make(cublasLtCreate, cublasLtDestroy);
  test::DeviceArray<std::uint8_t> workspace_{kWorkspaceBytes};
};

}  // namespace trtstack::cuda::benchmark
