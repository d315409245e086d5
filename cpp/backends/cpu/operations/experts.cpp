// A mixture of experts. Each pair of a row and one of its experts gets a slot, and the slots are
// grouped by expert, so that an expert multiplies all its rows at once.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "backends/cpu/context.h"
#include "backends/cpu/projection.h"

namespace trtstack::cpu {
namespace {

class Experts {
 public:
  Experts(const ExpertsOp& op, Context& context)
      : op_(op), index_(context.index), context_(context) {
    const std::size_t max_slots =
        context.memory->arena_rows * std::min<std::size_t>(op.top_k, op.experts.size());
    Epilogue gate{.bias = context.memory->address<float>(op.gate_up_bias),
                  .activation = op.activation,
                  .gated = op.gated,
                  .clamp = op.clamp};
    Epilogue down{.bias = context.memory->address<float>(op.down_bias)};
    for (const Expert& expert : op.experts) {
      gate_up_.emplace_back(expert.gate_up, gate, max_slots, true, context);
      down_.emplace_back(expert.down, down, max_slots, false, context);
      if (gate.bias != nullptr) gate.bias += expert.gate_up.rows;
      if (down.bias != nullptr) down.bias += expert.down.rows;
      context.expert_hidden.reserve(context.host_memory, max_slots * expert.down.columns);
    }
    context.expert_outputs.reserve(context.host_memory,
                                   max_slots * std::max(op.input.width, op.output.width));
  }

  void operator()() {
    const int num_rows = context_.step.num_rows(op_.input);
    choices_.resize(static_cast<std::size_t>(num_rows) * op_.top_k);
    context_.for_rows(num_rows, op_.num_experts * op_.top_k, [&](int row) { route(row); });
    assign_slots();
    if (!slots_.empty()) run_experts(num_rows);
    context_.for_rows(num_rows, op_.output.width * op_.top_k, [&](int row) { combine(row); });
  }

 private:
  struct Choice {
    int expert;  // among this rank's; out of their range if another rank holds it
    float weight;
    int slot;
  };

  struct Slot {
    int row;
    int expert;
    float weight;
  };

  bool is_local(const Choice& choice) const {
    return choice.expert >= 0 && choice.expert < std::ssize(down_);
  }
  int rows_of(int expert) const { return first_slots_[expert + 1] - first_slots_[expert]; }
  std::span<Choice> choices_of(std::size_t row) {
    return std::span(choices_).subspan(row * op_.top_k, op_.top_k);
  }

  // Fills `best` with the ids of the largest keys, in order of id, each with its key for a weight.
  static void keep_largest(std::span<const float> keys, std::span<Choice> best) {
    const auto count = static_cast<int>(best.size());
    for (int id = 0; id < std::ssize(keys); ++id) {
      int place = std::min(id, count);
      for (; place > 0 && keys[id] > best[place - 1].weight; --place) {
        if (place < count) best[place] = best[place - 1];
      }
      if (place < count) best[place] = {id, keys[id]};
    }
    std::ranges::sort(best, {}, &Choice::expert);
  }

  // A logit that is NaN makes every weight NaN.
  void route(int row) {
    const std::span<const float> logits(context_.row_of(op_.router_logits, row), op_.num_experts);
    const std::span<Choice> best = choices_of(row);
    const float total = op_.sigmoid ? choose_by_sigmoid(*op_.sigmoid, logits, best)
                                    : choose_by_softmax(logits, best);
    for (Choice& choice : best) choice = {choice.expert - op_.first_expert, choice.weight / total};
  }

  // These two return what the weights are still to be divided by.
  float choose_by_softmax(std::span<const float> logits, std::span<Choice> best) const {
    keep_largest(logits, best);
    const float largest = context_.kernels.maximum(logits.data(), op_.num_experts);
    float total = 0;
    for (Choice& choice : best) {
      choice.weight = std::exp(choice.weight - largest);
      if (op_.normalize) total += choice.weight;
    }
    for (int id = 0; id < op_.num_experts && !op_.normalize; ++id) {
      total += std::exp(logits[id] - largest);
    }
    return total;
  }

  float choose_by_sigmoid(const SigmoidRouting& rule, std::span<const float> logits,
                          std::span<Choice> best) const {
    const auto score = [&](int id) { return 1 / (1 + std::exp(-logits[id])); };
    const auto* bias = context_.memory->address<float>(rule.selection_bias);
    std::array<float, SigmoidRouting::kMaxExperts> room;
    const std::span<float> keys(room.data(), logits.size());
    for (int id = 0; id < op_.num_experts; ++id) keys[id] = score(id) + bias[id];
    const bool has_nan = std::ranges::any_of(keys, [](float key) { return std::isnan(key); });
    if (rule.top_groups < rule.num_groups) keep_top_groups(rule, keys);
    keep_largest(keys, best);
    float total = 0;
    for (Choice& choice : best) {
      choice.weight = score(choice.expert);
      total += choice.weight;
    }
    if (has_nan) return std::numeric_limits<float>::quiet_NaN();
    return op_.normalize ? total + 1e-20F : 1;
  }

  static void keep_top_groups(const SigmoidRouting& rule, std::span<float> keys) {
    const std::size_t size = keys.size() / rule.num_groups;
    std::array<float, SigmoidRouting::kMaxGroups> sums{};
    for (int group = 0; group < rule.num_groups; ++group) {
      std::array<Choice, 2> pair{};
      keep_largest(keys.subspan(group * size, size), pair);
      sums[group] = pair[0].weight + pair[1].weight;
    }
    std::array<Choice, SigmoidRouting::kMaxGroups> room{};
    const std::span<Choice> kept = std::span(room).first(rule.top_groups);
    keep_largest(std::span(sums).first(rule.num_groups), kept);
    for (int group = 0; group < rule.num_groups; ++group) {
      if (std::ranges::binary_search(kept, group, {}, &Choice::expert)) continue;
      std::ranges::fill(keys.subspan(group * size, size), -std::numeric_limits<float>::infinity());
    }
  }

  // A counting sort.
  void assign_slots() {
    first_slots_.assign(down_.size() + 1, 0);
    for (const Choice& choice : choices_) {
      if (is_local(choice)) ++first_slots_[choice.expert];
    }
    std::partial_sum(first_slots_.begin(), first_slots_.end(), first_slots_.begin());
    slots_.resize(first_slots_.back());
    for (int i = static_cast<int>(choices_.size()) - 1; i >= 0; --i) {
      Choice& choice = choices_[i];
      if (!is_local(choice)) continue;
      choice.slot = --first_slots_[choice.expert];
      slots_[choice.slot] = {i / op_.top_k, choice.expert, choice.weight};
    }
  }

  // A weighed one lies where the experts' outputs are yet to go.
  const float* input_of(int slot) const {
    const float* x = context_.row_of(op_.input, slots_[slot].row);
    if (!op_.weighs_input) return x;
    float* weighed = context_.expert_outputs.data() + std::ptrdiff_t{slot} * op_.input.width;
    const float weight = slots_[slot].weight;
    for (int i = 0; i < op_.input.width; ++i) weighed[i] = weight * x[i];
    return weighed;
  }

  // Starts the adapters' products for each expert's gate_up (0) or down (1). Returns whether any
  // slot has one.
  bool adapt(int matrix) {
    if (!context_.step.has_adapters) return false;
    AdaptedRows& adapted = context_.adapted;
    adapted.start(context_.memory->adapters, index_);
    float* gathered = context_.expert_outputs.data();  // as input_of() uses it
    const int width = op_.input.width;
    for (int slot = 0; slot < std::ssize(slots_); ++slot) {
      const AdapterPlace place = context_.step.adapter_of(op_.input, slots_[slot].row);
      if (!adapted.add(slot, place, 2 * slots_[slot].expert + matrix) || matrix == 1) continue;
      const float* x = input_of(slot);
      if (!op_.weighs_input) std::copy_n(x, width, gathered + std::ptrdiff_t{slot} * width);
    }
    if (adapted.empty()) return false;
    matrix == 0 ? adapted.shrink(gathered, width)
                : adapted.shrink(context_.expert_hidden.data(), down_.front().input_width());
    return true;
  }

  void run_experts(int num_rows) {
    const bool are_few = num_rows <= Projection::kMaxOwnRows;
    float* hidden = context_.expert_hidden.data();
    multiply(
        gate_up_, [this](int slot) { return input_of(slot); }, nullptr, hidden,
        are_few && !op_.weighs_input, adapt(0));
    const std::ptrdiff_t width = down_.front().input_width();
    multiply(
        down_, [=](int slot) { return hidden + slot * width; }, hidden,
        context_.expert_outputs.data(), are_few, adapt(1));
  }

  // One loop covers the items of all active experts, so the threads meet once. find_input(slot)
  // gives a row of `input`, which is null if they lie apart.
  template <class FindInput>
  void multiply(const std::vector<Projection>& projections, const FindInput& find_input,
                const float* input, float* output, bool workers_prepare, bool is_adapted) {
    const auto projected = [&](int expert) -> ProjectedRows {
      const std::ptrdiff_t first = first_slots_[expert];
      const Projection& projection = projections[expert];
      return {input == nullptr ? nullptr : input + first * projection.input_width(),
              output + first * projection.output_width(), rows_of(expert), first_slots_[expert],
              is_adapted ? std::optional(first_slots_[expert]) : std::nullopt};
    };
    if (!workers_prepare) {
      const auto num_slots = static_cast<int>(slots_.size());
      context_.for_rows(num_slots, projections.front().input_width(), [&](int slot) {
        const int expert = slots_[slot].expert;
        projections[expert].prepare(find_input(slot), projected(expert),
                                    slot - first_slots_[expert]);
      });
    }
    first_items_.assign(1, 0);
    int grain = std::numeric_limits<int>::max();
    for (int expert = 0; expert < std::ssize(projections); ++expert) {
      const int rows = rows_of(expert);
      first_items_.push_back(first_items_.back() +
                             (rows > 0 ? projections[expert].num_items(rows) : 0));
      if (rows > 0) grain = std::min(grain, projections[expert].grain(rows));
    }
    context_.pool.for_ranges(first_items_.back(), grain, [&](int item, int end, int worker) {
      while (item < end) {
        const auto next = std::ranges::upper_bound(first_items_, item);
        const auto expert = static_cast<int>(next - first_items_.begin() - 1);
        const int first = first_items_[expert];
        const int stop = std::min(end, *next);
        if (workers_prepare) {
          const auto find_row = [&](int row) { return find_input(first_slots_[expert] + row); };
          projections[expert].prepare_and_compute(projected(expert), find_row, item - first,
                                                  stop - first, worker);
        } else {
          projections[expert].compute(projected(expert), item - first, stop - first);
        }
        item = stop;
      }
    });
  }

  void combine(int row) {
    const int width = op_.output.width;
    float* output = context_.row_of(op_.output, row);
    const auto* scales = context_.memory->address<float>(op_.expert_scales);
    std::fill_n(output, width, 0.0F);
    for (const Choice& choice : choices_of(row)) {
      if (!is_local(choice)) continue;
      const float* result = context_.expert_outputs.data() + std::ptrdiff_t{choice.slot} * width;
      float weight = op_.weighs_input ? 1 : choice.weight;
      if (scales != nullptr) weight *= scales[choice.expert];
      for (int i = 0; i < width; ++i) output[i] += weight * result[i];
    }
    if (const float scale = op_.scale; scale != 1) {
      for (int i = 0; i < width; ++i) output[i] *= scale;
    }
    if (!op_.addend) return;
    const float* addend = context_.row_of(*op_.addend, row);
    for (int i = 0; i < width; ++i) output[i] += addend[i];
  }

  ExpertsOp op_;
  std::size_t index_;
  Context& context_;
  std::vector<Projection> gate_up_;  // for each of this rank's experts
  std::vector<Projection> down_;

  std::vector<Choice> choices_;  // [row, top_k]
  std::vector<Slot> slots_;
  // For each expert, and then the total:
  std::vector<int> first_slots_;
  std::vector<int> first_items_;
};

}  // namespace

template <>
Kernel bind_operation(const ExpertsOp& op, Context& context) {
  return Experts(op, context);
}

}  // namespace trtstack::cpu
