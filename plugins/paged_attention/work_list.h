// What the planner tells the kernels. In int32 words, a work list is:
//   WorkListHeader | DecodeItem... | arrival counters | PrefillItem...
// The last PrefillItems may be those of short slices, which are only appended to the cache: each of
// their tokens is among the DecodeItems.
// An item is done once for each head pack: up to 16 query heads that share a KV head.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace trtstack::cuda::attention {

inline constexpr int kMaxPackHeads = 16;

// A context is cut into segments at fixed positions. Each has a softmax of its own, and they are
// folded from the left, so it makes no difference whether one thread block or many computed them.
// Short segments spread a short context over the card; long ones keep the last fold short.
__host__ __device__ constexpr int segment_end(int position) {
  const int length = position < 4096 ? 256 : position < 16384 ? 512 : 1024;
  return (position | (length - 1)) + 1;
}

struct WorkListHeader {
  std::int32_t num_decode_items;
  std::int32_t arrivals_offset;  // in words
  std::uint32_t decode_tickets;  // see draw_ticket()
  std::uint32_t prefill_tickets;
};

// A sequence's one new token, against the positions [begin, end) of its context. Of a context in
// several parts, the first may hold any number of segments and each other holds one.
struct DecodeItem {
  std::int32_t row;
  std::int32_t position;
  std::int32_t first_block;
  std::int32_t begin;
  std::int32_t end;
  std::int32_t part;
  std::int32_t num_parts;
  // The parts leave their results in num_parts slots of the workspace. That is two or more, so
  // first_slot / 2 is this context's alone too, and indexes the arrival counters.
  std::int32_t first_slot;
};

// Consecutive tokens of a sequence: as many as a thread block takes at once.
struct PrefillItem {
  std::int32_t first_row;
  std::int32_t num_tokens;
  std::int32_t first_position;
  std::int32_t first_block;
};

template <typename T>
inline constexpr int kWordsOf = sizeof(T) / sizeof(std::int32_t);

// A slot holds, for each query head, head_size sums, then the softmax's state, then padding.
inline constexpr int kSlotExtraFloats = 4;

}  // namespace trtstack::cuda::attention
