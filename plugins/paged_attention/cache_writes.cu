// The small kernels around attention: appending prefill tokens, RoPE's table and block copies.
#include <stdexcept>
#include <string>

#include "common/launch.cuh"
#include "paged_attention/activations.cuh"
#include "paged_attention/cache_layout.cuh"
#include "paged_attention/paged_attention.h"

namespace trtstack::cuda {
namespace attention {
namespace {

// Block (i, h) rotates and writes KV head h of prefill item i.
template <typename F>
__global__ void __launch_bounds__(kThreads) attention_append(const KernelArguments args) {
  constexpr int kPieces = F::kHeadSize / kPieceSize;
  allow_next_kernel();
  const PrefillItem item = args.prefill_items[blockIdx.x];
  const Rows<F> rows(args, item.first_row);
  const int kv_head = static_cast<int>(blockIdx.y);
  wait_for_previous_kernel();
  for (int i = static_cast<int>(threadIdx.x); i < item.num_tokens * kPieces; i += kThreads) {
    const int piece = i % kPieces;
    const int row = i / kPieces;
    const int position = item.first_position + row;
    const int block = args.block_tables[item.first_block + (position >> args.block_shift)];
    const int key_head = args.num_heads + kv_head;
    const Piece loaded[] = {rows.load(row, key_head, piece, true),
                            rows.load(row, key_head + args.num_kv_heads, piece, false)};
#pragma unroll
    for (int kind = 0; kind < 2; ++kind) {
      std::uint8_t* slab = key_slab<F>(args, block, kv_head, position) + kind * F::kSlabBytes;
      rotate<F>(args, loaded[kind], piece, [&](int dimension, float4 quad) {
        store_cached<F>(slab + offset_in_slab(position, dimension * F::kElementBytes), quad,
                        kind == 0 ? args.inverse_k_scale : args.inverse_v_scale);
      });
    }
  }
}

}  // namespace

KernelFunction append_kernel(const AttentionConfig& config) {
  return dispatch_format(config,
                         [&]<typename F>() -> KernelFunction { return attention_append<F>; });
}

}  // namespace attention

namespace {

constexpr int kBlockSize = 256;

__global__ void rope_table(float* table, const std::int32_t* positions, int num_tokens,
                           const float* inverse_frequencies, int pairs, float magnitude) {
  constexpr double kTurn = 6.283185307179586;
  allow_next_kernel();
  wait_for_previous_kernel();
  const int index = static_cast<int>(blockIdx.x * kBlockSize + threadIdx.x);
  const int token = index / pairs;
  const int pair = index % pairs;
  if (token >= num_tokens) return;
  // Whole turns come off in double precision, since the angle may be in the millions.
  const double turns =
      __fmul_rn(static_cast<float>(positions[token]), inverse_frequencies[pair]) * (1 / kTurn);
  float sine = 0;
  float cosine = 0;
  sincospif(static_cast<float>(2 * (turns - rint(turns))), &sine, &cosine);
  float* row = table + std::int64_t{token} * 2 * pairs;
  row[pair] = cosine * magnitude;
  row[pairs + pair] = sine * magnitude;
}

// Block (i, l) makes copy i in layer l.
__global__ void copy_blocks(uint4* pool, std::int64_t num_blocks, int block_vectors,
                            const std::int32_t* pairs) {
  allow_next_kernel();
  wait_for_previous_kernel();
  uint4* layer = pool + blockIdx.y * num_blocks * block_vectors;
  const uint4* source = layer + std::int64_t{pairs[2 * blockIdx.x]} * block_vectors;
  uint4* destination = layer + std::int64_t{pairs[2 * blockIdx.x + 1]} * block_vectors;
  constexpr int kInFlight = 8;
  for (int first = static_cast<int>(threadIdx.x); first < block_vectors;
       first += kInFlight * kBlockSize) {
    uint4 vectors[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kBlockSize < block_vectors) vectors[i] = source[first + i * kBlockSize];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kBlockSize < block_vectors) destination[first + i * kBlockSize] = vectors[i];
    }
  }
}

}  // namespace

void launch_rope_table(float* table, const std::int32_t* positions, int num_tokens,
                       const float* inverse_frequencies, int pairs, float magnitude,
                       cudaStream_t stream) {
  if (num_tokens == 0 || pairs == 0) return;
  launch(rope_table, {dim3(ceil_div(num_tokens * pairs, kBlockSize)), dim3(kBlockSize)}, stream,
         table, positions, num_tokens, inverse_frequencies, pairs, magnitude);
}

void launch_block_copies(void* pool, int num_layers, std::int64_t num_blocks,
                         std::size_t block_bytes, const std::int32_t* pairs, int count,
                         cudaStream_t stream) {
  if (block_bytes % sizeof(uint4) != 0) {
    throw std::invalid_argument("a KV block must be a multiple of 16 bytes, not " +
                                std::to_string(block_bytes));
  }
  if (count == 0) return;
  launch(copy_blocks, {dim3(count, num_layers), dim3(kBlockSize)}, stream,
         static_cast<uint4*>(pool), num_blocks, static_cast<int>(block_bytes / sizeof(uint4)),
         pairs);
}

}  // namespace trtstack::cuda
