#include "weight_only_gemm/weight_only_gemm.h"

#include <bit>
#include <stdexcept>
#include <string>

#include "common/device_properties.h"
#include "weight_only_gemm/narrow_problem.h"

namespace trtstack::cuda {
namespace {

int segment_length(int n, int k) {
  using weight_only::kSegmentMultiple;
  const int segments = n >= weight_only::kLeastUncutColumns ? 1 : weight_only::kSegments;
  return ((k - 1) / (segments * kSegmentMultiple) + 1) * kSegmentMultiple;
}

}  // namespace

void require_valid(const NarrowWeight& weight, int k) {
  require_aligned(weight.data, "weight");
  require_aligned(weight.scales, "scales");
  const int group = weight.group_size;
  if (weight.format != WeightFormat::kInt4) {
    if (weight.zero_points == nullptr) return;
    throw std::invalid_argument("only int4 weights can have zero points");
  }
  if ((group != 32 && group != 64 && group != 128) || k % group != 0) {
    throw std::invalid_argument(
        "int4 groups hold 32, 64 or 128 inputs and divide their number, but " + std::to_string(k) +
        " inputs came in groups of " + std::to_string(group));
  }
  if (weight.zero_points != nullptr) require_aligned(weight.zero_points, "zero points");
}

void weight_only_gemm(const GemmProblem& problem, const NarrowWeight& weight, cudaStream_t stream) {
  require_valid(problem, 2);
  require_valid(weight, problem.k);
  if (problem.rows == 0) return;
  const weight_only::NarrowProblem narrow{
      problem, weight, segment_length(problem.n, problem.k),
      std::countr_zero(static_cast<unsigned>(weight.group_size))};
  const DeviceProperties device = current_device_properties();
  if constexpr (TRTSTACK_HOPPER_KERNELS) {
    if (device.sm == 90) return weight_only::run_sm90(narrow, device.multiprocessors, stream);
  }
  if constexpr (TRTSTACK_OTHERS_KERNELS) {
    return weight_only::run_sm80(narrow, device.multiprocessors, stream);
  }
  throw_not_built_for(device.sm);
}

}  // namespace trtstack::cuda
