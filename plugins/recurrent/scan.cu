// The recurrence, token by token in float32. A state's columns are independent, so a block is one
// warp, which keeps 16 columns of one head in registers through all of a slice's tokens. A lane
// has 4 columns of 16 keys: each number that it reads of q or k serves four products.
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/ptx.cuh"
#include "common/reduce.cuh"
#include "recurrent/scan.h"

namespace trtstack::cuda {
namespace {

constexpr int kColumns = 16;
constexpr int kKeyLanes = 8;  // that share a column
constexpr int kKeyQuads = kScanKeySize / 4;
constexpr int kOwnQuads = kKeyQuads / kKeyLanes;
constexpr int kStagedTokens = kWarpSize / 4;
constexpr float kLinearSoftplus = 20;  // from here on, softplus(x) rounds to x

// The norms' factors are not applied to q and k here, but to the sums that they give.
struct StagedToken {
  float4 vectors[2][kKeyQuads + 1];  // q and k; the odd length spreads the lanes over the banks
  float4 values[kColumns / 4];
  float inverse_lengths[2];
  float decay;
  float strength;
};

struct Place {
  int head;
  int column;  // the warp's first, among those of all heads
  int lane;
};

// Four lanes take a token: each has half of q or k, and four values.
template <typename T>
__device__ __forceinline__ void stage(const ScanArguments& args, Place place, int first_token,
                                      int count, StagedToken* staged) {
  const int index = place.lane / 4;
  const int part = place.lane % 4;
  const int kind = part / 2;
  const int key_columns = args.num_groups * kScanKeySize;
  const std::int64_t token = first_token + index;
  const T* row = static_cast<const T*>(args.qkv) +
                 token * (2 * key_columns + args.num_heads * args.value_size);
  StagedToken& to = staged[index];
  float squares = 0;
  if (index < count) {
    const int group = place.head / (args.num_heads / args.num_groups);
    const auto* source =
        reinterpret_cast<const uint4*>(row + kind * key_columns + group * kScanKeySize);
#pragma unroll
    for (int i = 0; i < kScanKeySize / kVectorSize; i += 2) {
      const int vector = i + part % 2;
      float x[kVectorSize];
      unpack_vector<T>(source[vector], x);
#pragma unroll
      for (const float each : x) squares = fmaf(each, each, squares);
      to.vectors[kind][2 * vector] = {x[0], x[1], x[2], x[3]};
      to.vectors[kind][2 * vector + 1] = {x[4], x[5], x[6], x[7]};
    }
    const uint2 values = reinterpret_cast<const uint2*>(row + 2 * key_columns + place.column)[part];
    const float2 low = unpack_pair<T>(values.x);
    const float2 high = unpack_pair<T>(values.y);
    to.values[part] = {low.x, low.y, high.x, high.y};
  }
  squares = warp_reduce<2>(squares, Sum{});
  if (index >= count) return;
  if (part % 2 == 0) {
    const float length = (squares + args.norm_epsilon) * (kind == 0 ? kScanKeySize : 1);
    to.inverse_lengths[kind] = args.is_delta ? rsqrtf(length) : 1;
  } else if (kind == 0) {
    const float* given =
        args.rates + token * args.rate_stride + place.head * (args.is_delta ? 2 : 1);
    const float rate = given[0] + args.step_bias[place.head];
    const float softplus = rate > kLinearSoftplus ? rate : log1pf(expf(rate));
    const float step = softplus < args.least_step ? args.least_step : softplus;
    to.decay = expf(-expf(args.log_decay[place.head]) * step);
    to.strength = args.is_delta ? 1 / (1 + expf(-given[1])) : step;
  }
}

__device__ __forceinline__ void unpack_quad(float4 quad, float (&values)[4]) {
  values[0] = quad.x;
  values[1] = quad.y;
  values[2] = quad.z;
  values[3] = quad.w;
}

// A lane's part of the state. In a slot it lies as in the registers, so whole lines move.
class OwnState {
 public:
  __device__ __forceinline__ OwnState(const ScanArguments& args, Place place)
      : part_(args.state), place_(place) {}

  __device__ __forceinline__ void load(StateSlot slot) {
    if (slot == kNoState) return;
#pragma unroll
    for (int i = 0; i < 4 * kOwnQuads; ++i) unpack_quad(in_slot(slot)[i * kWarpSize], rows_[i]);
  }

  __device__ __forceinline__ void save(StateSlot slot) const {
    if (slot == kNoState) return;
#pragma unroll
    for (int i = 0; i < 4 * kOwnQuads; ++i) {
      in_slot(slot)[i * kWarpSize] = {rows_[i][0], rows_[i][1], rows_[i][2], rows_[i][3]};
    }
  }

  __device__ __forceinline__ void load_keys(const float4* vector,
                                            float (&keys)[kOwnQuads][4]) const {
#pragma unroll
    for (int j = 0; j < kOwnQuads; ++j) {
      unpack_quad(vector[j * kKeyLanes + place_.lane % kKeyLanes], keys[j]);
    }
  }

  // S^T keys, in every lane that has the column.
  __device__ __forceinline__ void read(const float (&keys)[kOwnQuads][4], float (&sums)[4]) const {
#pragma unroll
    for (int c = 0; c < 4; ++c) sums[c] = 0;
#pragma unroll
    for (int i = 0; i < 4 * kOwnQuads; ++i) {
#pragma unroll
      for (int c = 0; c < 4; ++c) sums[c] = fmaf(rows_[i][c], keys[i / 4][i % 4], sums[c]);
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) sums[c] = warp_reduce<kKeyLanes>(sums[c], Sum{});
  }

  __device__ __forceinline__ void update(float decay, const float (&keys)[kOwnQuads][4],
                                         const float (&updates)[4]) {
#pragma unroll
    for (int i = 0; i < 4 * kOwnQuads; ++i) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        rows_[i][c] = fmaf(keys[i / 4][i % 4], updates[c], __fmul_rn(decay, rows_[i][c]));
      }
    }
  }

 private:
  __device__ __forceinline__ float4* in_slot(StateSlot slot) const {
    float* columns = part_.first + slot * part_.slot_floats + place_.column * kScanKeySize;
    return reinterpret_cast<float4*>(columns) + place_.lane;
  }

  StatePart part_;
  Place place_;
  float rows_[4 * kOwnQuads][4] = {};
};

template <typename T>
__device__ __forceinline__ void take_token(const ScanArguments& args, Place place, float skip,
                                           const StagedToken& staged, std::int64_t token,
                                           OwnState& state) {
  const int quad = place.lane / kKeyLanes;
  float keys[kOwnQuads][4];
  float values[4];
  float sums[4] = {};
  state.load_keys(staged.vectors[1], keys);
  unpack_quad(staged.values[quad], values);
  if (args.is_delta) state.read(keys, sums);
  const float recall = staged.decay * staged.inverse_lengths[1];
  const float strength = staged.strength * staged.inverse_lengths[1];
#pragma unroll
  for (int c = 0; c < 4; ++c) sums[c] = strength * fmaf(-recall, sums[c], values[c]);
  state.update(staged.decay, keys, sums);

  state.load_keys(staged.vectors[0], keys);
  state.read(keys, sums);
  if (place.lane % kKeyLanes != 0) return;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    sums[c] = fmaf(sums[c], staged.inverse_lengths[0], __fmul_rn(skip, values[c]));
  }
  T* output =
      static_cast<T*>(args.output) + token * args.num_heads * args.value_size + place.column;
  reinterpret_cast<uint2*>(output)[quad] = {pack_pair<T>(sums[0], sums[1]),
                                            pack_pair<T>(sums[2], sums[3])};
}

template <typename T>
__global__ void __launch_bounds__(kWarpSize) scan_slices(const ScanArguments args) {
  allow_next_kernel();
  wait_for_previous_kernel();
  StagedToken* staged = shared_memory<StagedToken>();
  const int column = static_cast<int>(blockIdx.x) * kColumns;
  const Place place{column / args.value_size, column, static_cast<int>(threadIdx.x)};
  const float skip = args.skip != nullptr ? args.skip[place.head] : 0;
  const StateRun* run = args.step.runs + args.step.first_runs[blockIdx.y];
  const StateRun* const end = args.step.runs + args.step.first_runs[blockIdx.y + 1];

  OwnState state(args, place);
  state.load(run->source);
  for (; run < end; ++run) {
    const int last = run->first_token + run->num_tokens;
    for (int first = run->first_token; first < last; first += kStagedTokens) {
      const int count = min(kStagedTokens, last - first);
      __syncwarp();
      stage<T>(args, place, first, count, staged);
      __syncwarp();
#pragma unroll 1
      for (int i = 0; i < count; ++i) take_token<T>(args, place, skip, staged[i], first + i, state);
    }
    state.save(run->destination);
  }
}

}  // namespace

void launch_scan(const ScanArguments& arguments, cudaStream_t stream) {
  const dim3 grid(arguments.num_heads * arguments.value_size / kColumns, arguments.step.num_slices);
  dispatch(arguments.type, [&]<typename T>() {
    launch(scan_slices<T>, {grid, dim3(kWarpSize), kStagedTokens * sizeof(StagedToken)}, stream,
           arguments);
  });
}

}  // namespace trtstack::cuda
