#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/ptx.cuh"
#include "common/reduce.cuh"
#include "images/images.h"

namespace trtstack::cuda {
namespace {

constexpr int kThreads = 128;

// In these three kernels, a thread takes one vector of row blockIdx.x.
LaunchShape shape_of_rows(int rows, int width) {
  return {dim3(rows, ceil_div(width, kThreads * kVectorSize)), dim3(kThreads)};
}

__device__ __forceinline__ int own_column() {
  return static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * kVectorSize;
}

__device__ __forceinline__ std::int64_t own_vector(std::int64_t row, int width) {
  return (row * width + own_column()) / kVectorSize;
}

template <typename T>
__global__ void image_input(const ImageInputArguments args) {
  allow_next_kernel();
  wait_for_previous_kernel();
  if (own_column() >= args.width) return;
  const std::int64_t index = own_vector(blockIdx.x, args.width);
  const int place = args.places[blockIdx.x];
  float values[kVectorSize] = {};
  if (args.input != nullptr && (args.adds || place < 0)) {
    unpack_vector<T>(static_cast<const uint4*>(args.input)[index], values);
  }
  if (place >= 0) {
    float features[kVectorSize];
    load_floats(args.features + place + own_column(), 0, features);
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) values[e] += features[e];
  }
  static_cast<uint4*>(args.output)[index] = pack_vector<T>(values);
}

template <typename T>
__global__ void mean_rows(const MeanRowsArguments args) {
  allow_next_kernel();
  wait_for_previous_kernel();
  if (own_column() >= args.width) return;
  float sums[kVectorSize] = {};
  for (int i = 0; i < args.count; ++i) {
    const std::int64_t index = own_vector(std::int64_t{blockIdx.x} * args.count + i, args.width);
    float values[kVectorSize];
    unpack_vector<T>(static_cast<const uint4*>(args.input)[index], values);
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) sums[e] += values[e];
  }
  const float share = __fdividef(1, static_cast<float>(args.count));
#pragma unroll
  for (float& sum : sums) sum *= share;
  static_cast<uint4*>(args.output)[own_vector(blockIdx.x, args.width)] = pack_vector<T>(sums);
}

template <typename T>
__global__ void clip(const ClipArguments args) {
  allow_next_kernel();
  wait_for_previous_kernel();
  if (own_column() >= args.width) return;
  const std::int64_t index = own_vector(blockIdx.x, args.width);
  float values[kVectorSize];
  unpack_vector<T>(static_cast<const uint4*>(args.input)[index], values);
#pragma unroll
  for (float& value : values) value = fminf(fmaxf(value, args.lowest), args.highest);
  static_cast<uint4*>(args.output)[index] = pack_vector<T>(values);
}

// Thread i of block r takes pair i of row r.
__global__ void axis_rope_table(const __grid_constant__ AxisRopeArguments args) {
  constexpr double kTurn = 6.283185307179586;
  allow_next_kernel();
  wait_for_previous_kernel();
  const unsigned pair = threadIdx.x;
  if (static_cast<int>(pair) >= args.pairs) return;
  const std::uint32_t word = args.axes[pair / 16];
  const int position = args.positions[3 * blockIdx.x + (word >> (pair % 16 * 2) & 3U)];
  const double turns =
      __fmul_rn(static_cast<float>(position), args.inverse_frequencies[pair]) * (1 / kTurn);
  float sine = 0;
  float cosine = 0;
  sincospif(static_cast<float>(2 * (turns - rint(turns))), &sine, &cosine);
  float* row = args.table + std::int64_t{blockIdx.x} * 2 * args.pairs;
  row[pair] = cosine * args.magnitude;
  row[args.pairs + pair] = sine * args.magnitude;
}

}  // namespace

void launch_image_input(const ImageInputArguments& arguments, cudaStream_t stream) {
  dispatch(arguments.type, [&]<typename T>() {
    launch(image_input<T>, shape_of_rows(arguments.rows, arguments.width), stream, arguments);
  });
}

void launch_mean_rows(const MeanRowsArguments& arguments, cudaStream_t stream) {
  dispatch(arguments.type, [&]<typename T>() {
    launch(mean_rows<T>, shape_of_rows(arguments.rows, arguments.width), stream, arguments);
  });
}

void launch_clip(const ClipArguments& arguments, cudaStream_t stream) {
  dispatch(arguments.type, [&]<typename T>() {
    launch(clip<T>, shape_of_rows(arguments.rows, arguments.width), stream, arguments);
  });
}

void launch_axis_rope_table(const AxisRopeArguments& arguments, cudaStream_t stream) {
  const dim3 warps(ceil_div(arguments.pairs, kWarpSize) * kWarpSize);
  launch(axis_rope_table, {dim3(arguments.rows), warps}, stream, arguments);
}

}  // namespace trtstack::cuda
