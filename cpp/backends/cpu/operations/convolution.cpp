#include <algorithm>
#include <vector>

#include "backends/cpu/context.h"

namespace trtstack::cpu {
namespace {

class ShortConvolution {
 public:
  ShortConvolution(const ConvolutionOp& op, Context& context)
      : op_(op), context_(context), zeros_(op.input.width) {}

  // The states are written only once all rows have read them.
  void operator()() {
    const HostStep& step = context_.step;
    const int width = op_.input.width;
    context_.for_rows(step.num_rows(op_.input), width, [&](int row) { convolve(row); });
    const std::vector<SequenceSlice>& slices = step.batch->slices;
    context_.for_rows(static_cast<int>(slices.size()), width, [&](int slice) {
      for (const StateRun& run : step.runs_of(slices[slice])) save(run);
    });
  }

 private:
  static constexpr int kHistory = ConvolutionOp::kTaps - 1;
  static_assert(ConvolutionOp::kTaps == Convolution::kTaps);

  // The input `offset` tokens into the run, or before it if that is negative.
  const float* input_at(const StateRun& run, int offset) const {
    if (offset >= 0) return context_.row_of(op_.input, run.first_token + offset);
    const float* history = context_.state_of(run.source, op_.state_offset);
    return history == nullptr ? zeros_.data() : history + (kHistory + offset) * zeros_.size();
  }

  void convolve(int row) const {
    const MemoryMap& memory = *context_.memory;
    const StateRun& first = context_.step.runs_of(*context_.step.slices[row]).front();
    Convolution work{.bias = op_.bias ? memory.address<float>(*op_.bias) : zeros_.data(),
                     .activation = op_.activation,
                     .count = op_.input.width,
                     .output = context_.row_of(op_.output, row)};
    for (int j = 0; j < Convolution::kTaps; ++j) {
      work.inputs[j] = input_at(first, row - first.first_token - kHistory + j);
      work.taps[j] = memory.address<float>(op_.taps[j]);
    }
    context_.kernels.convolve(work);
  }

  // Oldest first, which also shifts a history within its own slot.
  void save(const StateRun& run) const {
    float* history = context_.state_of(run.destination, op_.state_offset);
    for (int j = 0; j < kHistory; ++j, history += zeros_.size()) {
      std::copy_n(input_at(run, run.num_tokens - kHistory + j), zeros_.size(), history);
    }
  }

  ConvolutionOp op_;
  Context& context_;
  std::vector<float> zeros_;  // a row
};

}  // namespace

template <>
Kernel bind_operation(const ConvolutionOp& op, Context& context) {
  return ShortConvolution(op, context);
}

}  // namespace trtstack::cpu
