// Flash attention on mma.sync. A block has 64 queries of one head, and each warp 16 of them. Tiles
// of keys and values pass through shared memory, two at a time, and count from the slice's start.
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/ptx.cuh"
#include "common/reduce.cuh"
#include "encoder/encoder_attention.h"

namespace trtstack::cuda {
namespace {

constexpr int kTile = 64;  // of queries, and of keys
constexpr int kThreads = kTile / 16 * kWarpSize;
constexpr int kSharedTiles = 5;  // the queries, and two stages of keys and values

// In vectors. An odd number, so that the rows of an ldmatrix fall in different banks.
template <int kHead>
constexpr int kPitch = kHead / kVectorSize + 1;

// A slice's tiles are numbered from here on. It leaves room for them, and at most one more.
__device__ int first_tile(const Slices& slices, int slice) {
  return slices.starts[slice] / kTile + slice;
}

// Rows from `count` on, and columns past the head's own size, become zeros.
template <int kHead>
__device__ void copy_tile(uint4* tile, const uint4* rows, std::int64_t stride, int count,
                          int vectors) {
  constexpr int kVectors = kHead / kVectorSize;
  for (int i = static_cast<int>(threadIdx.x); i < kTile * kVectors; i += kThreads) {
    const int row = i / kVectors;
    const int column = i % kVectors;
    const bool valid = row < count && column < vectors;
    cp_async_16(tile + row * kPitch<kHead> + column, valid ? rows + row * stride + column : rows,
                valid);
  }
}

// A lane holds parts of two queries, 8 apart: elements 0 and 1 of a fragment, and 2 and 3.
template <typename T, int kHead>
struct WarpQueries {
  std::uint32_t queries[kHead / 16][4];
  float outputs[kHead / 8][4] = {};
  float maxima[2] = {-INFINITY, -INFINITY};
  float totals[2] = {};

  __device__ __forceinline__ void take(const uint4* keys, const uint4* values, int count,
                                       float factor) {
    const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
    float scores[kTile / 8][4] = {};
#pragma unroll
    for (int n = 0; n < kTile / 16; ++n) {
      if (16 * n >= count) break;
#pragma unroll
      for (int k = 0; k < kHead / 16; ++k) {
        std::uint32_t b[4];
        const int key = 16 * n + lane / 16 * 8 + lane % 8;
        ldmatrix_x4(b, keys + key * kPitch<kHead> + 2 * k + lane / 8 % 2);
        mma_m16n8k16<T>(scores[2 * n], queries[k], b[0], b[1]);
        mma_m16n8k16<T>(scores[2 * n + 1], queries[k], b[2], b[3]);
      }
    }
    weigh(scores, count - lane % 4 * 2, factor);
#pragma unroll
    for (int n = 0; n < kTile / 16; ++n) {
      if (16 * n >= count) break;
      const float (&low)[4] = scores[2 * n];
      const float (&high)[4] = scores[2 * n + 1];
      const std::uint32_t weights[4] = {pack_pair<T>(low[0], low[1]), pack_pair<T>(low[2], low[3]),
                                        pack_pair<T>(high[0], high[1]),
                                        pack_pair<T>(high[2], high[3])};
#pragma unroll
      for (int d = 0; d < kHead / 16; ++d) {
        std::uint32_t b[4];
        ldmatrix_x4_trans(b, values + (16 * n + lane % 16) * kPitch<kHead> + 2 * d + lane / 16);
        mma_m16n8k16<T>(outputs[2 * d], weights, b[0], b[1]);
        mma_m16n8k16<T>(outputs[2 * d + 1], weights, b[2], b[3]);
      }
    }
  }

  // `count` is that of the keys from this lane's first on.
  __device__ __forceinline__ void weigh(float (&scores)[kTile / 8][4], int count, float factor) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = maxima[half];
#pragma unroll
      for (int i = 0; i < kTile / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = i / 2 * 8 + i % 2 < count ? score * factor : -INFINITY;
        largest = fmaxf(largest, score);
      }
      largest = warp_reduce<4>(largest, Max());
      const float kept = fast_exp2(maxima[half] - largest);
      maxima[half] = largest;
      totals[half] *= kept;
#pragma unroll
      for (int i = 0; i < kHead / 4; ++i) outputs[i / 2][2 * half + i % 2] *= kept;
#pragma unroll
      for (int i = 0; i < kTile / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = fast_exp2(score - largest);
        totals[half] += score;
      }
    }
  }
};

// Block (tile, head). Heads are padded with zeros to kHead.
template <typename T, int kHead>
__global__ void __launch_bounds__(kThreads) encoder_attention(const EncoderAttention work) {
  constexpr int kTileVectors = kTile * kPitch<kHead>;
  const int tile = static_cast<int>(blockIdx.x);
  const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
  const int warp_row = static_cast<int>(threadIdx.x) / kWarpSize * 16;
  allow_next_kernel();
  wait_for_previous_kernel();
  int slice = 0;
  for (int end = work.slices.count; end - slice > 1;) {
    const int middle = (slice + end) / 2;
    (first_tile(work.slices, middle) <= tile ? slice : end) = middle;
  }
  const std::int64_t start = work.slices.starts[slice];
  const int length = static_cast<int>(work.slices.starts[slice + 1] - start);
  const int first_query = (tile - first_tile(work.slices, slice)) * kTile;
  if (first_query >= length) return;

  const int vectors = work.head_size / kVectorSize;
  const std::int64_t width = std::int64_t{work.num_heads} * vectors;
  const std::int64_t stride = 3 * width;
  const uint4* text = static_cast<const uint4*>(work.qkv) + start * stride + blockIdx.y * vectors;
  uint4* const shared = shared_memory<uint4>();
  const auto stage_of = [&](int key) { return shared + (1 + key / kTile % 2 * 2) * kTileVectors; };
  const auto fetch = [&](int key) {
    for (int part = 0; part < 2 && key < length; ++part) {
      copy_tile<kHead>(stage_of(key) + part * kTileVectors,
                       text + key * stride + (1 + part) * width, stride, length - key, vectors);
    }
    cp_async_commit();
  };
  copy_tile<kHead>(shared, text + first_query * stride, stride, length - first_query, vectors);
  fetch(0);

  WarpQueries<T, kHead> warp;
  const bool has_queries = first_query + warp_row < length;
  for (int key = 0; key < length; key += kTile) {
    cp_async_wait<0>();
    __syncthreads();  // this stage has come, and every warp has left the other
    fetch(key + kTile);
    if (!has_queries) continue;
    if (key == 0) {
#pragma unroll
      for (int k = 0; k < kHead / 16; ++k) {
        ldmatrix_x4(warp.queries[k],
                    shared + (warp_row + lane % 16) * kPitch<kHead> + 2 * k + lane / 16);
      }
    }
    warp.take(stage_of(key), stage_of(key) + kTileVectors, length - key, work.scale * kLog2E);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float inverse = 1 / warp_reduce<4>(warp.totals[half], Sum());
    const int query = first_query + warp_row + 8 * half + lane / 4;
    if (query >= length) continue;
    auto* pairs = static_cast<std::uint32_t*>(work.output) +
                  4 * ((start + query) * width + blockIdx.y * vectors) + lane % 4;
#pragma unroll
    for (int d = 0; d < kHead / 8; ++d) {
      const float* sums = warp.outputs[d] + 2 * half;
      if (d < vectors) pairs[4 * d] = pack_pair<T>(sums[0] * inverse, sums[1] * inverse);
    }
  }
}

template <typename T, int kHead, int... kLarger>
void launch_smallest(const EncoderAttention& work, cudaStream_t stream) {
  if constexpr (sizeof...(kLarger) > 0) {
    if (work.head_size > kHead) return launch_smallest<T, kLarger...>(work, stream);
  }
  const dim3 grid(work.rows / kTile + work.slices.count, work.num_heads);
  launch(encoder_attention<T, kHead>,
         {grid, dim3(kThreads), sizeof(uint4) * kSharedTiles * kTile * kPitch<kHead>}, stream,
         work);
}

}  // namespace

void launch_encoder_attention(const EncoderAttention& attention, cudaStream_t stream) {
  dispatch(attention.type,
           [&]<typename T>() { launch_smallest<T, 32, 64, 80, 128>(attention, stream); });
}

}  // namespace trtstack::cuda
