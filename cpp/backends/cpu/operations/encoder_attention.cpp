#include <algorithm>
#include <vector>

#include "backends/cpu/context.h"
#include "backends/cpu/kernels/encoder_kernels.h"
#include "support/arithmetic.h"

namespace trtstack::cpu {
namespace {

// Each part of a text packs the keys and values anew, which so many queries repay.
constexpr int kPartQueries = 576;

struct TextPart {
  const SequenceSlice* slice;
  int first_query;
};

}  // namespace

// Items go head by head, so that threads have equal work however the texts' lengths differ.
template <>
Kernel bind_operation(const EncoderAttentionOp& op, Context& context) {
  const std::size_t scratch = std::size_t{2} * op.head_size() *
                              round_up(context.limits.max_tokens, HeadAttention::kKeyMultiple);
  context.attention_scratch.reserve(context.host_memory, scratch * context.pool.size());
  return [op, scratch, &context, parts = std::vector<TextPart>()]() mutable {
    parts.clear();
    for (const SequenceSlice& slice : context.step.batch->slices) {
      for (int at = 0; at < slice.num_tokens; at += kPartQueries) parts.push_back({&slice, at});
    }
    const auto count = static_cast<int>(parts.size());
    context.pool.for_ranges(count * op.num_heads, 1, [&](int begin, int end, int worker) {
      for (int item = begin; item < end; ++item) {
        const auto& [slice, first_query] = parts[item % count];
        const int column = item / count * op.head_size();
        const float* text = context.row_of(op.qkv, slice->first_token) + column;
        context.kernels.encoder->attend({
            .head_size = op.head_size(),
            .scale = op.scale,
            .in_int16 = op.in_int16,
            .num_queries = std::min(kPartQueries, slice->num_tokens - first_query),
            .num_keys = slice->num_tokens,
            .queries = text + std::ptrdiff_t{first_query} * op.qkv.width,
            .keys = text + op.output.width,
            .values = text + 2 * op.output.width,
            .stride = op.qkv.width,
            .output = context.row_of(op.output, slice->first_token + first_query) + column,
            .output_stride = op.output.width,
            .scratch = context.attention_scratch.data() + scratch * worker,
        });
      }
    });
  };
}

}  // namespace trtstack::cpu
