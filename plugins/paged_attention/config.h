// The plain types of paged_attention.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/half_type.h"

namespace trtstack::cuda {

// What the layers that share a pool have in common.
struct AttentionConfig {
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_size = 0;                   // 64, 96, 128, 256 or 512
  HalfType type = HalfType::kFloat16;  // of qkv, the output and a 16-bit cache
  bool fp8_cache = false;              // E4M3
  int tokens_per_block = 32;           // a power of two from 16 to 256
  int window = 0;         // a token sees this many positions, its own included; 0 is all
  int max_sequences = 0;  // of a step, padding included
  int max_tokens = 0;     // of a step, padding included
  int max_seq_len = 0;
  int multiprocessors = 0;  // how many to size grids for; 0 is all that the card has
  // Lets plan() give a few tokens on a long context to the decode kernel, which spreads a context
  // over the card. The bits are the same; a step then may have more decodes than sequences.
  bool split_short_slices = false;
  // A token sees back only to the last multiple of `window`, which must be of whole blocks.
  bool chunked = false;
  bool has_sharing_layers = false;  // whether launch() may be given `shares_kv`
};

// Consecutive tokens of one sequence.
struct AttentionSlice {
  std::int32_t first_token = 0;  // row of qkv and of the output
  std::int32_t num_tokens = 0;
  std::int32_t start_position = 0;  // tokens of this sequence that are already in the cache
  std::int32_t first_block = 0;     // where its table starts in AttentionArguments::block_tables
};

// All that launch() takes from a step on the host. For a step of single tokens, num_decodes alone
// shapes the launch, so a CUDA graph serves every step that has as many.
struct AttentionStep {
  std::size_t work_list_words = 0;  // how many plan() wrote
  int num_decodes = 0;
  int num_prefill_items = 0;
  int num_append_items = 0;  // of the short slices that are among the decodes
  int num_prefill_tokens = 0;
  // The first prefill items, each of which is too much of the step for one multiprocessor, and the
  // most segments that any of them sees.
  int num_long_items = 0;
  int most_segments = 0;
};

// Rows for plan_rows(). Pointers are to device memory, and earlier kernels may have written them.
struct DeviceRows {
  int count = 0;
  // With a block size, each so many of the real rows are consecutive tokens that all see each
  // other.
  int num_real = 0;
  int block_size = 0;
  std::int64_t most_positions = 0;  // about the sum of their contexts, by which work is divided
  const std::int32_t* positions = nullptr;
  const std::int32_t* tables = nullptr;  // where each one's starts in the block tables
  std::int32_t* work_list = nullptr;     // with room for step_of_rows(count).work_list_words
};

// Pointers are to device memory, aligned to 16 bytes unless they hold int32.
struct AttentionArguments {
  const void* qkv = nullptr;    // [tokens, (heads + 2 * KV heads) * head size]: Q, then K, then V
  std::int64_t qkv_stride = 0;  // elements from row to row, a multiple of 8
  void* output = nullptr;       // [tokens, heads * head size]
  std::int64_t output_stride = 0;
  void* cache = nullptr;  // this layer's blocks: see PagedAttention::block_bytes()

  // These two are read while the kernel before may still run, so a copy must have put them there.
  std::int32_t* work_list = nullptr;  // kernels count in it, and leave it as they found it
  const std::int32_t* block_tables = nullptr;

  const float* rope_table = nullptr;  // from launch_rope_table(); null for no rotation
  int rope_pairs = 0;                 // dimension i pairs with i + rope_pairs; a multiple of 4
  float scale = 0;                    // of the scores; positive
  float k_scale = 1;                  // an 8-bit cache holds K / k_scale and V / v_scale
  float v_scale = 1;
  void* workspace = nullptr;  // needs no initial value; all layers and pools may share one
  // If positive, a scaled score s becomes cap * tanh(s / cap). For heads of 128 or 256.
  float soft_cap = 0;
  // [heads], optional: a score that joins the softmax as it is, and has no value. For heads of 64.
  const float* sinks = nullptr;
  // `qkv` is Q alone, and an earlier launch of this step has written the cache.
  bool shares_kv = false;
};

}  // namespace trtstack::cuda
