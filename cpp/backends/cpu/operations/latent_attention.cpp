// A task is one token and a pack of its heads. The rows that the token sees are cut into parts by
// their number alone, and the parts are folded in order, whether one thread takes them or several.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "backends/cpu/latent_cache.h"
#include "support/arithmetic.h"

namespace trtstack::cpu {
namespace {

class LatentAttention {
 public:
  LatentAttention(const LatentAttentionOp& op, Context& context)
      : op_(op),
        context_(context),
        rows_(op.rows, op.rope, context),
        stride_(round_up(op.head_size(), kPanelRows)),
        packs_(ceil_div(op.num_heads, kHeads)),
        sums_size_(static_cast<std::size_t>(stride_ + 2) * kHeads),
        scratch_per_worker_(2 * sums_size_ + std::size_t{kHeads + kLatentSpan} * stride_),
        ample_tasks_(context.pool.size() == 1 ? 0 : 4 * context.pool.size()) {
    if (op.compressed) compressed_.emplace(*op.compressed, op.rope, context);
    context.attention_scratch.reserve(context.host_memory,
                                      scratch_per_worker_ * context.pool.size());
    context.attention_parts.reserve(context.host_memory, sums_size_ * kMostParts * ample_tasks_);
  }

  void operator()() const {
    rows_.write_step();
    if (compressed_) compressed_->write_step();
    if (only_writes(in_head_, context_.step.batch->output_rows.size())) return;
    const int num_tasks = context_.step.num_rows(op_.queries) * packs_;
    const bool shares_parts = num_tasks < ample_tasks_;
    const auto part_at = [&](int task, int part) {
      return sums_at(context_.attention_parts.data() + (task * kMostParts + part) * sums_size_);
    };
    const auto compute_shared_parts = [&](int begin, int end, int worker) {
      for (int i = begin; i < end; ++i) {
        const Task task = open(i / kMostParts, worker);
        if (i % kMostParts >= task.num_parts) continue;
        load_queries(task);
        compute_part(task, i % kMostParts, part_at(i / kMostParts, i % kMostParts));
      }
    };
    if (shares_parts) context_.pool.for_ranges(num_tasks * kMostParts, 1, compute_shared_parts);
    context_.pool.for_ranges(num_tasks, 1, [&](int begin, int end, int worker) {
      for (int i = begin; i < end; ++i) {
        const Task task = open(i, worker);
        if (!shares_parts) load_queries(task);
        clear(task, task.whole, context_.memory->address<float>(op_.sinks));
        for (int part = 0; part < task.num_parts; ++part) {
          if (!shares_parts) compute_part(task, part, task.part);
          fold(task, shares_parts ? part_at(i, part) : task.part);
        }
        store_output(task);
      }
    });
  }

 private:
  static constexpr int kHeads = 2 * kPanelRows;  // which share the widening of each row
  static constexpr int kMostParts = 16;
  static constexpr int kShortestPart = 4 * kLatentSpan;

  // A softmax in the making, for each head of a pack.
  struct Sums {
    float* values;  // [head, stride]
    float* maxima;
    float* totals;
  };

  struct Task {
    int token;
    int first_head;
    int num_heads;
    int num_own;  // of the rows that it sees, those from op.rows
    int num_seen;
    int part_length;
    int num_parts;
    Sums whole;
    Sums part;
    float* queries;  // as panels
    float* keys;     // [span, stride]
  };

  Sums sums_at(float* memory) const {
    return {memory, memory + stride_ * kHeads, memory + (stride_ + 1) * kHeads};
  }

  Task open(int index, int worker) const {
    const int token = index / packs_;
    const int first_head = index % packs_ * kHeads;
    const int most = op_.selection ? op_.selection->width : std::numeric_limits<int>::max();
    const int own = rows_.cache().count_for(token);
    const int seen = compressed_ ? own + std::min(compressed_->cache().count_for(token), most)
                                 : std::min(own, most);
    const int length = std::max(kShortestPart, round_up(ceil_div(seen, kMostParts), kLatentSpan));
    float* scratch = context_.attention_scratch.data() + worker * scratch_per_worker_;
    return {.token = token,
            .first_head = first_head,
            .num_heads = std::min(kHeads, op_.num_heads - first_head),
            .num_own = std::min(own, seen),
            .num_seen = seen,
            .part_length = length,
            .num_parts = ceil_div(seen, length),
            .whole = sums_at(scratch),
            .part = sums_at(scratch + sums_size_),
            .queries = scratch + 2 * sums_size_,
            .keys = scratch + 2 * sums_size_ + kHeads * stride_};
  }

  void load_queries(const Task& task) const {
    const int width = op_.head_size();
    const int position = context_.step.positions[task.token];
    const float scale = op_.scale * (op_.position_scale ? op_.position_scale->at(position) : 1);
    const float* heads = context_.row_of(op_.queries, task.token) + task.first_head * width;
    std::transform(heads, heads + task.num_heads * width, task.keys,
                   [scale](float value) { return value * scale; });
    rotate_rows(op_.rope, *context_.memory, position, task.keys, task.num_heads, width);
    heads_to_panels(task.keys, task.num_heads, width, task.queries);
  }

  void load_key(const Task& task, int ordinal, float* row) const {
    const bool is_own = ordinal < task.num_own;
    const LatentCache& cache = is_own || !compressed_ ? rows_.cache() : compressed_->cache();
    const int end = cache.end_for(task.token);
    const int place = is_own ? ordinal : ordinal - task.num_own;
    int index = end - cache.count_for(task.token) + place;
    if (op_.selection && is_own == !compressed_) {
      const auto* chosen = context_.memory->address<std::int32_t>(*op_.selection) +
                           static_cast<std::ptrdiff_t>(task.token) * op_.selection->width;
      index = std::clamp(chosen[place], 0, end - 1);
    }
    cache.load(task.token, index, row);
  }

  void clear(const Task& task, const Sums& sums, const float* sinks) const {
    std::fill_n(sums.values, task.num_heads * stride_, 0.0F);
    for (int head = 0; head < task.num_heads; ++head) {
      sums.maxima[head] = sinks != nullptr ? sinks[task.first_head + head]
                                           : -std::numeric_limits<float>::infinity();
      sums.totals[head] = sinks != nullptr ? 1 : 0;
    }
  }

  // Has a head's sums count from a maximum of at least `floor`.
  void raise_maximum(const Sums& sums, int head, float floor) const {
    if (floor <= sums.maxima[head]) return;
    const float shrink = std::exp(sums.maxima[head] - floor);
    sums.maxima[head] = floor;
    sums.totals[head] *= shrink;
    float* values = sums.values + head * stride_;
    for (int i = 0, size = op_.value_size(); i < size; ++i) values[i] *= shrink;
  }

  void compute_part(const Task& task, int part, const Sums& sums) const {
    const KernelSet& kernels = context_.kernels;
    std::array<float, std::size_t{kLatentSpan} * kHeads> scores;   // [key, head]
    std::array<float, std::size_t{kLatentSpan} * kHeads> weights;  // [head, key]
    clear(task, sums, nullptr);
    const int end = std::min(task.num_seen, (part + 1) * task.part_length);
    for (int first = part * task.part_length; first < end; first += kLatentSpan) {
      const int count = std::min(kLatentSpan, end - first);
      for (int key = 0; key < count; ++key) load_key(task, first + key, task.keys + key * stride_);
      kernels.multiply_floats({.element = DataType::kFloat32,
                               .panels = task.queries,
                               .panel_stride = std::ptrdiff_t{kPanelRows} * op_.head_size(),
                               .column_stride = kPanelRows,
                               .num_panels = ceil_div(task.num_heads, kPanelRows),
                               .num_columns = op_.head_size(),
                               .x = task.keys,
                               .x_stride = stride_,
                               .num_rows = count,
                               .y = scores.data(),
                               .y_stride = kHeads});
      for (int head = 0; head < task.num_heads; ++head) {
        float* own = weights.data() + head * kLatentSpan;
        for (int key = 0; key < count; ++key) own[key] = scores[key * kHeads + head];
        raise_maximum(sums, head, kernels.maximum(own, count));
        sums.totals[head] += kernels.exponentiate(own, count, sums.maxima[head], own);
      }
      kernels.multiply_floats({.element = DataType::kFloat32,
                               .panels = task.keys,
                               .panel_stride = kPanelRows,
                               .column_stride = stride_,
                               .num_panels = ceil_div(op_.value_size(), kPanelRows),
                               .num_columns = count,
                               .x = weights.data(),
                               .x_stride = kLatentSpan,
                               .num_rows = task.num_heads,
                               .y = sums.values,
                               .y_stride = stride_,
                               .accumulate = true});
    }
  }

  void fold(const Task& task, const Sums& part) const {
    for (int head = 0; head < task.num_heads; ++head) {
      raise_maximum(task.whole, head, part.maxima[head]);
      const float weight = std::exp(part.maxima[head] - task.whole.maxima[head]);
      task.whole.totals[head] += weight * part.totals[head];
      for (int i = head * stride_, end = i + op_.value_size(); i < end; ++i) {
        task.whole.values[i] += weight * part.values[i];
      }
    }
  }

  void store_output(const Task& task) const {
    const int size = op_.value_size();
    float* output = context_.row_of(op_.output, task.token) + task.first_head * size;
    for (int head = 0; head < task.num_heads; ++head) {
      const float* values = task.whole.values + head * stride_;
      const float inverse = 1 / task.whole.totals[head];
      for (int i = 0; i < size; ++i) output[head * size + i] = values[i] * inverse;
    }
    if (!op_.rotates_values()) return;
    rotate_rows(op_.rope, *context_.memory, -context_.step.positions[task.token], output,
                task.num_heads, size);
  }

  LatentAttentionOp op_;
  Context& context_;
  LatentWriter rows_;
  std::optional<LatentWriter> compressed_;
  int stride_;
  int packs_;  // of heads
  std::size_t sums_size_;
  std::size_t scratch_per_worker_;
  int ample_tasks_;  // with fewer, threads share each task's parts
  DraftAttention in_head_ = draft_attention_of(*context_.plan, context_.index);
};

}  // namespace

template <>
Kernel bind_operation(const LatentAttentionOp& op, Context& context) {
  return LatentAttention(op, context);
}

}  // namespace trtstack::cpu
