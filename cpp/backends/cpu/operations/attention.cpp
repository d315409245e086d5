// Paged attention. A step first writes all its K and V to the cache; then tiles of queries attend
// to what the cache holds.
#include <algorithm>
#include <stdexcept>
#include <vector>

#include "backends/cpu/context.h"
#include "backends/cpu/tile_attention.h"
#include "support/message.h"

namespace trtstack::cpu {
namespace {

// With fewer tasks than this, as when one long sequence decodes, threads share each task's spans.
constexpr int kAmpleTasksPerThread = 4;
constexpr std::int64_t kMaxParts = 8192;

void write_cache(const AttentionLayer& layer) {
  constexpr int kMinTokens = 2;
  const HostStep& step = layer.context.step;
  const int block_size = layer.context.limits.tokens_per_block;
  const int num_kv_heads = layer.op.shares_kv ? 0 : layer.group.num_kv_heads;
  const int num_tokens = step.num_rows(layer.op.qkv);
  layer.context.pool.for_ranges(num_tokens, kMinTokens, [&](int begin, int end, int worker) {
    float* key = layer.scratch(worker);
    for (int token = begin; token < end; ++token) {
      const int position = step.positions[token];
      if (layer.fills_rope) {
        layer.rope->set_position(token, step.rope_position(token), step.slices[token]->is_long);
      }
      const BlockId block = layer.block_table(token)[position / block_size];
      for (int head = 0; head < num_kv_heads; ++head) {
        layer.copy_rotated(token, layer.op.num_heads + head, key);
        float* room = key + layer.padded_head_size();
        const float* value = layer.value_of(token, head, room);
        if (layer.layout.has_words()) {
          auto* words = reinterpret_cast<std::int16_t*>(room + layer.padded_head_size());
          layer.layout.store_words(layer.pool(), block, head, position % block_size, key, value,
                                   *layer.context.kernels.words, words);
        } else {
          layer.layout.store(layer.pool(), block, head, position % block_size, key, value);
        }
      }
    }
  });
}

class Attention {
 public:
  explicit Attention(const AttentionLayer& layer) : layer_(layer), pool_(layer.context.pool) {
    Context& context = layer.context;
    context.attention_scratch.reserve(context.host_memory,
                                      layer.scratch_per_worker() * pool_.size());
    if (pool_.size() == 1) return;
    const std::int64_t max_spans = context.limits.max_seq_len / kSpan + 1;
    max_parts_ = std::min(kMaxParts, max_spans * kAmpleTasksPerThread * pool_.size());
    context.attention_parts.reserve(context.host_memory, layer.sums_size() * max_parts_);
  }

  void operator()() {
    if (!layer_.op.shares_kv || layer_.fills_rope) write_cache(layer_);
    if (only_writes(layer_.in_head, layer_.context.step.batch->output_rows.size())) return;
    list_tasks();
    const auto num_tasks = static_cast<int>(tasks_.size());
    if (num_tasks < kAmpleTasksPerThread * pool_.size() && list_parts()) return run_in_parts();
    pool_.for_ranges(num_tasks, 1, [&](int begin, int end, int worker) {
      for (int task = begin; task < end; ++task) open(task, worker).run();
    });
  }

 private:
  struct Task {
    Range tokens;
    int kv_head;
    std::size_t first_part = 0;
  };

  struct Part {
    int task;
    int span;
  };

  TileAttention open(int task, int worker) const {
    return {layer_, tasks_[task].tokens, tasks_[task].kv_head, worker};
  }
  float* memory_of(std::size_t part) const {
    return layer_.context.attention_parts.data() + part * layer_.sums_size();
  }

  // Neighbouring tasks share a KV head, whose pages then stay in the thread's cache.
  void list_tasks() {
    const int tile = layer_.tile_tokens();
    tasks_.clear();
    for (int head = 0; head < layer_.group.num_kv_heads; ++head) {
      for (const SequenceSlice& slice : layer_.context.step.batch->slices) {
        const int end = slice.first_token + slice.num_tokens;
        for (int token = slice.first_token; token < end; token += tile) {
          tasks_.push_back({{token, std::min(end, token + tile)}, head});
        }
      }
    }
  }

  // Returns whether the tasks divide into more parts, and there is room for those.
  bool list_parts() {
    parts_.clear();
    for (int task = 0; task < std::ssize(tasks_); ++task) {
      tasks_[task].first_part = parts_.size();
      const Range spans = open(task, 0).spans();
      for (int span = spans.begin; span < spans.end; ++span) parts_.push_back({task, span});
    }
    return parts_.size() > tasks_.size() && std::ssize(parts_) <= max_parts_;
  }

  void run_in_parts() const {
    pool_.for_ranges(static_cast<int>(parts_.size()), 1, [&](int begin, int end, int worker) {
      for (int i = begin; i < end; ++i) {
        open(parts_[i].task, worker).compute_part(parts_[i].span, memory_of(i));
      }
    });
    pool_.for_ranges(static_cast<int>(tasks_.size()), 1, [&](int begin, int end, int worker) {
      for (int task = begin; task < end; ++task) {
        open(task, worker).merge_parts(memory_of(tasks_[task].first_part));
      }
    });
  }

  AttentionLayer layer_;
  ThreadPool& pool_;
  std::int64_t max_parts_ = 0;
  std::vector<Task> tasks_;
  std::vector<Part> parts_;
};

void share_rope_table(const Rope& rope, AttentionLayer& layer) {
  Context& context = layer.context;
  const auto rotation = RopeTable::Rotation::of(rope, *context.memory);
  for (const auto& table : context.rope_tables) {
    if (table->matches(rotation)) layer.rope = table.get();
  }
  layer.fills_rope = layer.in_head != DraftAttention::kNotOfHead;  // its passes have other rows
  if (layer.rope != nullptr) return;
  context.rope_tables.push_back(
      std::make_unique<RopeTable>(rotation, context.limits.max_tokens, context.host_memory));
  layer.rope = context.rope_tables.back().get();
  layer.fills_rope = true;
}

}  // namespace

template <>
Kernel bind_operation(const AttentionOp& op, Context& context) {
  const KvGroup& group = context.plan->kv_groups.at(op.kv_group);
  if (group.dtype != DataType::kFloat32 && group.dtype != DataType::kFloat16 &&
      group.dtype != DataType::kBFloat16 && group.dtype != DataType::kFloat8E4M3 &&
      group.dtype != DataType::kInt8 && group.dtype != DataType::kInt16) {
    throw std::runtime_error(
        message("the cpu back end has no KV cache of type ", name_of(group.dtype)));
  }
  require(group.dtype != DataType::kInt16 || (group.head_size % kPanelRows == 0 && !op.soft_cap &&
                                              op.k_scale == 1 && op.v_scale == 1),
          "an int16 KV cache takes heads of a multiple of 16, with no soft cap and no scales");
  AttentionLayer layer{op, group, KvLayout(group, op, context.limits.tokens_per_block), context};
  if (op.rope) share_rope_table(*op.rope, layer);
  return Attention(layer);
}

}  // namespace trtstack::cpu
