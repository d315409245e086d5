// One pass lays out what the tokens give each head, so that the next reads it in order:
//   [group, token, q and k] and then [head, token, decay and strength]
// In the second, an item is one tile of one head's state, through all of a slice's tokens.
#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/cpu/context.h"
#include "support/arithmetic.h"

namespace trtstack::cpu {
namespace {

class Scan {
 public:
  Scan(const ScanOp& op, Context& context)
      : op_(op),
        context_(context),
        tiles_per_head_(ceil_div(op.value_size(), kScanColumns)),
        norm_scales_(std::size_t{2} * op.key_size, 1 / static_cast<float>(op.key_size)) {
    // An RMS norm leaves a length of sqrt(key_size).
    std::fill_n(norm_scales_.begin() + op.key_size, op.key_size, std::sqrt(norm_scales_[0]));
    const auto* log_decays = context.memory->address<float>(op.log_decay);
    for (int head = 0; head < op.num_heads; ++head) decays_.push_back(-std::exp(log_decays[head]));
    context.scan_inputs.reserve(
        context.host_memory,
        context.memory->arena_rows * 2 * (op.num_groups * op.key_size + op.num_heads));
  }

  void operator()() {
    num_rows_ = context_.step.num_rows(op_.qkv);
    context_.for_rows(static_cast<int>(num_rows_), op_.qkv.width, [&](int row) { prepare(row); });
    // Slices alternate, so that the threads' shares of long and short ones are alike.
    const std::vector<SequenceSlice>& slices = context_.step.batch->slices;
    const auto num_slices = static_cast<int>(slices.size());
    const int num_items = op_.num_heads * num_slices * tiles_per_head_;
    context_.pool.for_ranges(num_items, 1, [&](int begin, int end, int /*worker*/) {
      for (int item = begin; item < end; ++item) {
        const int pair = item / tiles_per_head_;
        for (const StateRun& run : context_.step.runs_of(slices[pair % num_slices])) {
          scan(run, pair / num_slices, item % tiles_per_head_ * kScanColumns);
        }
      }
    });
  }

 private:
  // It counts as 0, or the state would fill with denormal numbers, which are slow.
  static constexpr float kLeastDecay = 0x1p-60F;
  static constexpr float kLinearSoftplus = 20;  // from here on, softplus(x) rounds to x

  float* queries_and_keys(int group, int row) const {
    return context_.scan_inputs.data() + (group * num_rows_ + row) * 2 * op_.key_size;
  }
  ScanTile::Rates* rates(int head, int row) const {
    return reinterpret_cast<ScanTile::Rates*>(queries_and_keys(op_.num_groups, 0)) +
           head * num_rows_ + row;
  }

  void prepare(int row) const {
    const bool is_delta = op_.rule == ScanRule::kGatedDelta;
    const std::ptrdiff_t size = op_.key_size;
    const float* input = context_.row_of(op_.qkv, row);
    for (int kind = 0; kind < 2; ++kind) {
      for (int group = 0; group < op_.num_groups; ++group, input += size) {
        float* own = queries_and_keys(group, row) + kind * size;
        if (is_delta) {
          context_.kernels.normalize(NormKind::kRms, input, op_.key_size,
                                     ScanOp::kNormEpsilon / static_cast<float>(size),
                                     &norm_scales_[kind * size], own);
        } else {
          std::copy_n(input, size, own);
        }
      }
    }
    const auto* biases = context_.memory->address<float>(op_.step_bias);
    const std::ptrdiff_t each = op_.rates_per_head();
    const float* given = context_.row_of(op_.rates, row) + op_.first_head * each;
    for (int head = 0; head < op_.num_heads; ++head, given += each) {
      const float rate = given[0] + biases[head];
      const float step =
          std::max(rate > kLinearSoftplus ? rate : std::log1p(std::exp(rate)), op_.least_step);
      const float decay = std::exp(decays_[head] * step);
      *rates(head, row) = {decay < kLeastDecay ? 0 : decay,
                           is_delta ? 1 / (1 + std::exp(-given[1])) : step};
    }
  }

  void scan(const StateRun& run, int head, int first_column) const {
    const int width = std::min(kScanColumns, op_.value_size() - first_column);
    const std::ptrdiff_t column = head * op_.value_size() + first_column;
    const std::size_t offset = op_.state_offset + sizeof(float) * column * op_.key_size;
    const float* source = context_.state_of(run.source, offset);
    float* state = context_.state_of(run.destination, offset);
    if (source == nullptr) std::fill_n(state, width * op_.key_size, 0.0F);
    const int row = run.first_token;
    context_.kernels.scan(
        {.recalls = op_.rule == ScanRule::kGatedDelta,
         .key_size = op_.key_size,
         .num_columns = width,
         .num_tokens = run.num_tokens,
         .queries_and_keys = queries_and_keys(head / (op_.num_heads / op_.num_groups), row),
         .rates = rates(head, row),
         .values = context_.row_of(op_.qkv, row) + (op_.qkv.width - op_.output.width) + column,
         .value_stride = op_.qkv.width,
         .skip = op_.skip ? context_.memory->address<float>(*op_.skip)[head] : 0,
         .source = source == nullptr ? state : source,
         .state = state,
         .output = context_.row_of(op_.output, row) + column,
         .output_stride = op_.output.width});
  }

  ScanOp op_;
  Context& context_;
  int tiles_per_head_;
  std::vector<float> norm_scales_;  // q's, then k's
  std::vector<float> decays_;       // [head]: the logarithm, for a step of 1
  std::ptrdiff_t num_rows_ = 0;
};

}  // namespace

template <>
Kernel bind_operation(const ScanOp& op, Context& context) {
  return Scan(op, context);
}

}  // namespace trtstack::cpu
