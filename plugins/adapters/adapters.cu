// Rows come in windows of 16, a tensor-core tile. There is a block for each row and range of
// outputs, and the first row of a window to have an adapter serves all there that have it. Its
// block makes t = A x in shared memory, with K dealt to the warps, and then adds B t to its
// outputs. So a prompt reads its adapter once for 16 tokens, and no block waits for another.
//
// A sum does not mind the order of its terms, so a lane's adjacent bytes of a row serve as its
// fragments, and nothing but t passes through shared memory.
#include <algorithm>
#include <stdexcept>

#include "adapters/adapters.h"
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/ptx.cuh"
#include "common/reduce.cuh"

namespace trtstack::cuda {
namespace {

constexpr int kWindow = 16;
constexpr int kWarps = 8;
constexpr int kRanks = kAdapterRankTile;
constexpr int kTile = kAdapterOutputTile;
constexpr int kPassRanks = 512;  // that shared memory holds; more take further passes
constexpr int kStep = 32;        // of K
static_assert(kWarps * kWarpSize == kWindow * kRanks);

struct Shared {
  float partial[kWarps][kWindow][kRanks];
  std::uint16_t t[kWindow][kPassRanks + kRanks];  // the odd length spreads rows over the banks
};

// The rows that a block serves.
struct Group {
  const std::byte* adapter;
  const PackedPatch* patch;  // null if it serves none
  std::int64_t first_row;    // of the window, in the output
  unsigned members;          // a bit for each row of the window

  __device__ bool has(int row) const { return (members >> row & 1U) != 0; }
  template <typename Element>
  __device__ const Element* at(std::int64_t offset) const {
    return reinterpret_cast<const Element*>(adapter + offset);
  }
};

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x) % kWarpSize; }
__device__ __forceinline__ int warp() { return static_cast<int>(threadIdx.x) / kWarpSize; }

__device__ __forceinline__ Group find_group(const AdapterProduct& product) {
  int row = static_cast<int>(blockIdx.x);
  SlotTile tile{.num_slots = product.rows};
  if (product.tiles != nullptr) {
    tile = product.tiles[row / product.tile_rows];
    row -= tile.first_tile * product.tile_rows;
  }
  if (row >= tile.num_slots) return {};
  const int window = row - row % kWindow;
  AdapterPlace own = kNoAdapter;
  if (lane() < kWindow && window + lane() < tile.num_slots) {
    const int slot = tile.first_slot + window + lane();
    own = product.places[product.slot_rows != nullptr ? product.slot_rows[slot] : slot];
  }
  const AdapterPlace place = __shfl_sync(kFullWarp, own, row - window);
  const unsigned members = __ballot_sync(kFullWarp, own == place);
  if (place == kNoAdapter || __ffs(members) - 1 != row - window) return {};
  Group group{product.pool + place * kAdapterAlignment, nullptr, tile.first_slot + window, members};
  const std::int64_t patches = group.at<std::int64_t>(0)[product.operation];
  if (patches == 0) return {};
  group.patch = group.at<PackedPatch>(patches) + 2 * tile.expert + product.matrix;
  return group.patch->num_parts > 0 ? group : Group{};
}

// Of a row of the window, or -1 if it is no member.
__device__ __forceinline__ std::int64_t input_row(const AdapterProduct& product, const Group& group,
                                                  int row) {
  if (!group.has(row)) return -1;
  return product.gathers ? product.slot_rows[group.first_row + row] : group.first_row + row;
}

// E4M3 widens exactly.
template <typename T>
__device__ __forceinline__ uint4 load_input(const AdapterProduct& product, std::int64_t row,
                                            int column) {
  if (row < 0) return {};
  const std::int64_t vector = (row * product.k + column) / kVectorSize;
  if (product.fp8_scales == nullptr) return static_cast<const uint4*>(product.input)[vector];
  const uint2 codes = static_cast<const uint2*>(product.input)[vector];
  const auto widen = [](std::uint32_t pair) {
    const float2 values =
        unpack_pair<__half>(e4m3_pair_to_half_pair(static_cast<std::uint16_t>(pair)));
    return pack_pair<T>(values.x, values.y);
  };
  return {widen(codes.x), widen(codes.x >> 16U), widen(codes.y), widen(codes.y >> 16U)};
}

// Each warp's share of kRanks rows of A, from `a` on, times the window.
template <typename T>
__device__ __forceinline__ void multiply_share(const AdapterProduct& product, const Group& group,
                                               const T* a, Shared& shared) {
  const int line = lane() / 4;
  const int part = lane() % 4;
  const std::int64_t low_row = input_row(product, group, line);
  const std::int64_t high_row = input_row(product, group, line + 8);
  float sums[2][4] = {};
#pragma unroll 4
  for (int at = warp() * kStep + part * kVectorSize; at < product.k; at += kWarps * kStep) {
    uint4 weights[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      weights[j] = *reinterpret_cast<const uint4*>(a + std::int64_t{8 * j + line} * product.k + at);
    }
    const uint4 low = load_input<T>(product, low_row, at);
    const uint4 high = load_input<T>(product, high_row, at);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      mma_m16n8k16<T>(sums[j], {low.x, high.x, low.y, high.y}, weights[j].x, weights[j].y);
      mma_m16n8k16<T>(sums[j], {low.z, high.z, low.w, high.w}, weights[j].z, weights[j].w);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    shared.partial[warp()][line + i % 4 / 2 * 8][i / 4 * 8 + 2 * part + i % 2] = sums[i / 4][i % 4];
  }
}

// Fills kRanks columns of t. A thread finishes one value.
template <typename T>
__device__ __forceinline__ void shrink(const AdapterProduct& product, const Group& group,
                                       int first_rank, Shared& shared) {
  const T* a = group.at<T>(group.patch->a) + std::int64_t{first_rank} * product.k;
  const int row = static_cast<int>(threadIdx.x) / kRanks;
  const int rank = static_cast<int>(threadIdx.x) % kRanks;
  const std::int64_t source = input_row(product, group, row);
  float sum = 0;
  if (product.tokens != nullptr) {
    const int index = source < 0 ? -1 : product.tokens[source] - product.first_token;
    if (index >= 0 && index < product.k) sum = to_float(a[std::int64_t{rank} * product.k + index]);
  } else {
    multiply_share(product, group, a, shared);
    __syncthreads();
#pragma unroll
    for (int each = 0; each < kWarps; ++each) sum += shared.partial[each][row][rank];
    if (product.fp8_scales != nullptr && source >= 0) sum *= product.fp8_scales[source];
  }
  const std::uint32_t rounded = pack_pair<T>(sum * group.patch->scale * product.scale, 0);
  shared.t[row][first_rank % kPassRanks + rank] = static_cast<std::uint16_t>(rounded);
  __syncthreads();
}

struct Span {
  int first;
  int end;
};

// Those of a part's ranks that are in the pass, if it has any of the outputs.
__device__ __forceinline__ Span ranks_of(const PackedPart& part, int pass, Span outputs) {
  if (part.first_output >= outputs.end || part.end_output <= outputs.first) return {};
  return {max(part.first_rank, pass), min(part.first_rank + part.num_ranks, pass + kPassRanks)};
}

template <typename T>
__device__ __forceinline__ void add_vector(const AdapterProduct& product, std::int64_t row,
                                           int column, const float* gains,
                                           const float (&terms)[kVectorSize]) {
  const std::int64_t vector = (row * product.n + column) / kVectorSize;
  float values[kVectorSize];
  if (product.float32_output) {
    load_floats(static_cast<const float*>(product.output) + vector * kVectorSize, 0, values);
  } else {
    unpack_vector<T>(static_cast<const uint4*>(product.output)[vector], values);
  }
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    values[i] += terms[i];
    if (gains == nullptr) continue;
    const float bias = product.bias != nullptr ? product.bias[column + i] : 0;
    values[i] = fmaf(values[i] - bias, gains[column + i], bias);
  }
  if (product.float32_output) {
    auto* output = static_cast<float4*>(product.output) + 2 * vector;
    output[0] = {values[0], values[1], values[2], values[3]};
    output[1] = {values[4], values[5], values[6], values[7]};
  } else {
    static_cast<uint4*>(product.output)[vector] = pack_vector<T>(values);
  }
}

// A warp adds B t to kTile outputs. B's rows are dealt so that a lane ends with 8 outputs in a row,
// and product j makes only those of parity j % 2: a gate or an up needs half of the products.
template <typename T>
__device__ __forceinline__ void expand(const AdapterProduct& product, const Group& group, int pass,
                                       int first_output, const Shared& shared) {
  const int line = lane() / 4;
  const int quarter = lane() % 4;
  const PackedPatch& patch = *group.patch;
  const bool is_scaled = patch.gains != 0 && pass + kPassRanks >= patch.num_ranks;
  bool is_changed = is_scaled;
  float sums[4][4] = {};
#pragma unroll 1
  for (int index = 0; index < patch.num_parts; ++index) {
    const PackedPart part = group.at<PackedPart>(patch.parts)[index];
    const Span ranks = ranks_of(part, pass, {first_output, first_output + kTile});
    const int output = first_output - part.first_output + line / 2 * 8 + line % 2 * 2;
    for (int rank = ranks.first + 4 * quarter; rank < ranks.end; rank += kRanks) {
      is_changed = true;
      const auto low = *reinterpret_cast<const uint2*>(&shared.t[line][rank - pass]);
      const auto high = *reinterpret_cast<const uint2*>(&shared.t[line + 8][rank - pass]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (part.step == 2 && j % 2 != part.parity) continue;
        const std::int64_t row = (output + j / 2 * 4 + j % 2) >> (part.step - 1);
        const auto b = *reinterpret_cast<const uint2*>(group.at<T>(part.b) + row * part.num_ranks +
                                                       (rank - part.first_rank));
        mma_m16n8k16<T>(sums[j], {low.x, high.x, low.y, high.y}, b.x, b.y);
      }
    }
  }
  const int column = first_output + quarter * kVectorSize;
  if (!is_changed || column >= product.n) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (!group.has(line + 8 * half)) continue;
    float terms[kVectorSize];
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) terms[i] = sums[i / 4 * 2 + i % 2][2 * half + i % 4 / 2];
    add_vector<T>(product, group.first_row + line + 8 * half, column,
                  is_scaled ? group.at<float>(patch.gains) : nullptr, terms);
  }
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    adapter_product(const AdapterProduct product, int outputs_each) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const Group group = find_group(product);
  if (group.patch == nullptr) return;
  Shared& shared = *shared_memory<Shared>();
  const int first_output = static_cast<int>(blockIdx.y) * outputs_each;
  const Span outputs{first_output, min(first_output + outputs_each, product.n)};
#pragma unroll 1
  for (int pass = 0; pass < group.patch->num_ranks; pass += kPassRanks) {
#pragma unroll 1
    for (int index = 0; index < group.patch->num_parts; ++index) {
      const Span ranks = ranks_of(group.at<PackedPart>(group.patch->parts)[index], pass, outputs);
#pragma unroll 1
      for (int rank = ranks.first; rank < ranks.end; rank += kRanks) {
        shrink<T>(product, group, rank, shared);
      }
    }
#pragma unroll 1
    for (int at = outputs.first + warp() * kTile; at < outputs.end; at += kWarps * kTile) {
      expand<T>(product, group, pass, at, shared);
    }
    __syncthreads();
  }
}

}  // namespace

void launch_adapters(const AdapterProduct& product, cudaStream_t stream) {
  if (product.n % kVectorSize != 0 || (product.tokens == nullptr && product.k % kStep != 0)) {
    throw std::invalid_argument("an adapter needs a multiple of 8 outputs and of 32 inputs");
  }
  // Every block of a row makes t anew, so each takes about as much of B as that reads of A.
  const int outputs_each = product.tokens != nullptr ? 1024 : std::clamp(product.k, 512, 4096);
  const dim3 grid(product.rows, ceil_div(product.n, outputs_each));
  dispatch(product.type, [&]<typename T>() {
    launch(adapter_product<T>, {grid, dim3(kWarps * kWarpSize), sizeof(Shared)}, stream, product,
           outputs_each);
  });
}

}  // namespace trtstack::cuda
