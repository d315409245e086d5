// A thread has eight columns. One block for each slice does all that touches the state: its first
// three tokens, and the saving. So no block reads a slot that another writes. Any further blocks
// take a token each.
#include "activation/functions.cuh"
#include "common/launch.cuh"
#include "recurrent/convolution.h"

namespace trtstack::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTaps = ConvolutionArguments::kTaps;
constexpr int kHistory = kTaps - 1;

// The latest inputs of a thread's columns, oldest first.
template <typename T>
class Window {
 public:
  __device__ __forceinline__ Window(const ConvolutionArguments& args, int vector)
      : args_(args), vector_(vector) {}

  __device__ __forceinline__ void load(StateSlot slot) {
    if (slot == kNoState) return;
#pragma unroll
    for (int j = 0; j < kHistory; ++j) load_floats(history(slot, j), vector_, inputs_[j + 1]);
  }

  __device__ __forceinline__ void save(StateSlot slot) const {
    if (slot == kNoState) return;
#pragma unroll
    for (int j = 0; j < kHistory; ++j) {
      const float (&x)[kVectorSize] = inputs_[j + 1];
      float4* pair = reinterpret_cast<float4*>(history(slot, j)) + 2 * vector_;
      pair[0] = {x[0], x[1], x[2], x[3]};
      pair[1] = {x[4], x[5], x[6], x[7]};
    }
  }

  __device__ __forceinline__ void take(int token) {
#pragma unroll
    for (int j = 0; j < kHistory; ++j) {
#pragma unroll
      for (int e = 0; e < kVectorSize; ++e) inputs_[j][e] = inputs_[j + 1][e];
    }
    unpack_vector<T>(static_cast<const uint4*>(args_.input)[index_of(token)], inputs_[kHistory]);
  }

  __device__ __forceinline__ void write(int token) const {
    float sums[kVectorSize] = {};
    if (args_.bias != nullptr) load_floats(args_.bias, vector_, sums);
#pragma unroll
    for (int j = 0; j < kTaps; ++j) {
      float taps[kVectorSize];
      load_floats(args_.taps[j], vector_, taps);
#pragma unroll
      for (int e = 0; e < kVectorSize; ++e) sums[e] = fmaf(taps[e], inputs_[j][e], sums[e]);
    }
    activate(args_.activation, sums);
    static_cast<uint4*>(args_.output)[index_of(token)] = pack_vector<T>(sums);
  }

 private:
  __device__ __forceinline__ std::int64_t index_of(int token) const {
    return std::int64_t{token} * (args_.width / kVectorSize) + vector_;
  }
  __device__ __forceinline__ float* history(StateSlot slot, int row) const {
    return args_.state.first + slot * args_.state.slot_floats + row * args_.width;
  }

  const ConvolutionArguments& args_;
  int vector_;
  float inputs_[kTaps][kVectorSize] = {};
};

template <typename T>
__global__ void __launch_bounds__(kThreads) convolve(const ConvolutionArguments args) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const StateStep& step = args.step;
  const int block = static_cast<int>(blockIdx.x);
  const int vector = static_cast<int>(blockIdx.y * kThreads + threadIdx.x);
  if (vector * kVectorSize >= args.width) return;
  Window<T> window(args, vector);

  if (block >= step.num_slices) {
    const int token = block - step.num_slices;
    if (step.slice_offsets[token] < kHistory) return;
#pragma unroll
    for (int j = kHistory; j >= 0; --j) window.take(token - j);
    window.write(token);
    return;
  }

  const StateRun first = step.runs[step.first_runs[block]];
  window.load(first.source);
  for (int index = step.first_runs[block]; index < step.first_runs[block + 1]; ++index) {
    const StateRun run = step.runs[index];
    const int end = run.first_token + run.num_tokens;
#pragma unroll 1
    for (int token = run.first_token; token < end; ++token) {
      const bool is_early = token < first.first_token + kHistory;
      if (!is_early) token = max(token, end - kHistory);
      window.take(token);
      if (is_early) window.write(token);
    }
    window.save(run.destination);
  }
}

}  // namespace

void launch_convolution(const ConvolutionArguments& arguments, cudaStream_t stream) {
  const StateStep& step = arguments.step;
  const bool has_later_tokens =
      step.may_have_empty_slices || step.num_tokens >= step.num_slices + kHistory;
  const dim3 grid(step.num_slices + (has_later_tokens ? step.num_tokens : 0),
                  ceil_div(arguments.width, kThreads * kVectorSize));
  dispatch(arguments.type,
           [&]<typename T>() { launch(convolve<T>, {grid, dim3(kThreads)}, stream, arguments); });
}

}  // namespace trtstack::cuda
