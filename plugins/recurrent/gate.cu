// A warp takes one piece of a row: what a norm spans, or else a vector for each lane.
#include "activation/functions.cuh"
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "recurrent/gate.h"

namespace trtstack::cuda {
namespace {

constexpr int kWarps = 4;

__host__ __device__ __forceinline__ int piece_size(const GateArguments& args) {
  return args.norm_scale != nullptr ? args.norm_size : kWarpSize * kVectorSize;
}

template <typename T>
__device__ __forceinline__ void load_input(const GateArguments& args, std::int64_t row, int vector,
                                           bool gates, float (&values)[kVectorSize]) {
  const std::int64_t index = row * (args.width / kVectorSize) + vector;
  unpack_vector<T>(static_cast<const uint4*>(args.input)[index], values);
  if (!gates) return;
  float factors[kVectorSize];
  if (args.scalar_stride > 0) {
    const float factor = static_cast<const float*>(args.gate)[row * args.scalar_stride];
#pragma unroll
    for (float& each : factors) each = factor;
  } else {
    unpack_vector<T>(static_cast<const uint4*>(args.gate)[index], factors);
  }
  activate(args.activation, factors);
#pragma unroll
  for (int e = 0; e < kVectorSize; ++e) values[e] *= factors[e];
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize) gate_rows(const GateArguments args) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int size = piece_size(args);
  const int pieces = ceil_div(args.width, size);
  const std::int64_t piece = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const std::int64_t row = piece / pieces;
  if (row >= args.rows) return;
  const int column = static_cast<int>(piece % pieces) * size;
  const int first = column / kVectorSize + static_cast<int>(threadIdx.x % kWarpSize);
  const int end = min(column + size, args.width) / kVectorSize;

  float values[kVectorSize];
  float inverse = 1;
  if (args.norm_scale != nullptr) {
    float squares = 0;
    for (int vector = first; vector < end; vector += kWarpSize) {
      load_input<T>(args, row, vector, args.norm_follows_gate, values);
#pragma unroll
      for (const float value : values) squares = fmaf(value, value, squares);
    }
    inverse = rsqrtf(warp_reduce(squares, Sum{}) / static_cast<float>(size) + args.epsilon);
  }
  for (int vector = first; vector < end; vector += kWarpSize) {
    load_input<T>(args, row, vector, true, values);
    if (args.norm_scale != nullptr) {
      float scales[kVectorSize];
      load_floats(args.norm_scale, vector, scales);
#pragma unroll
      for (int e = 0; e < kVectorSize; ++e) values[e] *= inverse * scales[e];
    }
    static_cast<uint4*>(args.output)[row * (args.width / kVectorSize) + vector] =
        pack_vector<T>(values);
  }
}

}  // namespace

void launch_gate(const GateArguments& arguments, cudaStream_t stream) {
  const std::int64_t pieces =
      std::int64_t{arguments.rows} * ceil_div(arguments.width, piece_size(arguments));
  dispatch(arguments.type, [&]<typename T>() {
    launch(gate_rows<T>, {dim3(ceil_div(pieces, kWarps)), dim3(kWarps * kWarpSize)}, stream,
           arguments);
  });
}

}  // namespace trtstack::cuda
