#include <cstdint>

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/ptx.cuh"
#include "common/reduce.cuh"
#include "common/row_width.h"
#include "norm/qk_norm.h"

namespace trtstack::cuda {
namespace {

constexpr int kThreads = 256;

// Each group of kLanes lanes takes one head of row blockIdx.x, and each lane one vector of it.
template <typename T, int kLanes>
__global__ void __launch_bounds__(kThreads)
    qk_norm_kernel(const QkNormArguments arguments, int heads_to_write) {
  allow_next_kernel();
  const int head = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) / kLanes;
  const int vector = static_cast<int>(threadIdx.x % kLanes);
  const int head_vectors = arguments.head_size / kVectorSize;
  const int normed_heads = arguments.num_heads + arguments.num_kv_heads;
  const bool has_vector = head < heads_to_write && vector < head_vectors;
  float scales[kVectorSize] = {};
  if (has_vector) {
    load_floats(head < arguments.num_heads ? arguments.q_scale : arguments.k_scale, vector, scales);
  }
  wait_for_previous_kernel();

  const std::int64_t first_head =
      std::int64_t{blockIdx.x} * (normed_heads + arguments.num_kv_heads);
  const std::int64_t index = (first_head + head) * head_vectors + vector;
  const uint4 loaded = has_vector ? static_cast<const uint4*>(arguments.input)[index] : uint4{};
  float values[kVectorSize];
  unpack_vector<T>(loaded, values);
  float squares = 0;
#pragma unroll
  for (const float value : values) squares = fmaf(value, value, squares);
  squares = warp_reduce<kLanes>(squares, Sum{});
  const float inverse_deviation =
      rsqrtf(squares / static_cast<float>(arguments.head_size) + arguments.epsilon);
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) values[j] = values[j] * inverse_deviation * scales[j];
  if (!has_vector) return;
  static_cast<uint4*>(arguments.output)[index] =
      head < normed_heads ? pack_vector<T>(values) : loaded;
}

template <typename T, int kLanes>
void launch_with(const QkNormArguments& arguments, cudaStream_t stream) {
  const bool copies_values = arguments.input != arguments.output;
  const int heads = arguments.num_heads + (copies_values ? 2 : 1) * arguments.num_kv_heads;
  launch(qk_norm_kernel<T, kLanes>,
         {dim3(arguments.rows, ceil_div(heads * kLanes, kThreads)), dim3(kThreads)}, stream,
         arguments, heads);
}

}  // namespace

void launch_qk_norm(const QkNormArguments& arguments, cudaStream_t stream) {
  check_row_width("a QK norm", arguments.head_size, kWarpSize * kVectorSize);
  if (arguments.rows == 0) return;
  dispatch(arguments.type, [&]<typename T>() {
    if (arguments.head_size <= kWarpSize / 2 * kVectorSize) {
      launch_with<T, kWarpSize / 2>(arguments, stream);
    } else {
      launch_with<T, kWarpSize>(arguments, stream);
    }
  });
}

}  // namespace trtstack::cuda
