// A linear layer on the set's MixedKernels.
#pragma once

#include <algorithm>

#include "backends/cpu/context.h"
#include "backends/cpu/kernels/encoder_kernels.h"
#include "backends/cpu/packed_matrix.h"

namespace trtstack::cpu {

// A thread rounds a band of rows for itself, and takes it through the whole weight. Only where rows
// are few do threads share a band, each with some of the panels.
class MixedProjection {
 public:
  static bool takes(const LinearOp& op, const Context& context) {
    const Weight& weight = op.weight;
    const bool is_plain =
        op.activation == Activation::kIdentity || op.activation == Activation::kGelu;
    return context.kernels.mixed != nullptr && weight.activations == ActivationFormat::kInt8Mixed &&
           weight.rows % kGroupRows == 0 && is_plain && !op.gated && !op.soft_cap;
  }

  MixedProjection(const LinearOp& op, Context& context)
      : op_(op), matrix_(op.weight, *context.memory), context_(context) {
    context.transformed_input.reserve(context.host_memory, scratch_floats() * context.pool.size());
  }

  void operator()() const {
    const int num_rows = context_.step.num_rows(op_.input);
    if (num_rows == 0) return;
    const int threads = context_.pool.size();
    const int num_bands = std::min(round_up(ceil_div(num_rows, MixedProduct::kMaxRows), threads),
                                   ceil_div(num_rows, kFewestBandRows));
    const int groups = matrix_.rows / kGroupRows;
    const int parts = std::min(ceil_div(threads, num_bands), groups);
    context_.pool.for_ranges(num_bands * parts, 1, [&](int begin, int end, int worker) {
      for (int item = begin; item < end; ++item) {
        const auto row_of = [&](std::int64_t band) {
          return static_cast<int>(band * num_rows / num_bands);
        };
        const int first = row_of(item / parts);
        const int part = item % parts;
        compute(first, row_of(item / parts + 1) - first, part * groups / parts,
                (part + 1) * groups / parts, worker);
      }
    });
  }

 private:
  static constexpr int kGroupRows = MixedProduct::kPanelMultiple * kPanelRows;
  static constexpr int kFewestBandRows = 48;

  // A row of floats, and then the band's bytes.
  std::size_t scratch_floats() const {
    return (1 + MixedProduct::kMaxRows / sizeof(float)) * matrix_.columns;
  }

  void compute(int first_row, int num_rows, int first_group, int end_group, int worker) const {
    const MixedKernels& kernels = *context_.kernels.mixed;
    const int columns = matrix_.columns;
    float* scratch = context_.transformed_input.data() + worker * scratch_floats();
    auto* values = reinterpret_cast<std::int8_t*>(scratch + columns);
    RoundedRow rows[MixedProduct::kMaxRows];
    for (std::ptrdiff_t row = 0; row < num_rows; ++row) {
      rows[row] = kernels.round(context_.row_of(op_.input, first_row + row), columns, scratch,
                                values + row * columns);
    }
    kernels.multiply({.panels = matrix_.data,
                      .first_panel = first_group * MixedProduct::kPanelMultiple,
                      .end_panel = end_group * MixedProduct::kPanelMultiple,
                      .num_columns = columns,
                      .scales = matrix_.row_scales,
                      .bias = context_.memory->address<float>(op_.bias),
                      .has_gelu = op_.activation == Activation::kGelu,
                      .x = values,
                      .rows = rows,
                      .num_rows = num_rows,
                      .y = context_.row_of(op_.output, first_row),
                      .y_stride = op_.output.width});
  }

  LinearOp op_;
  PackedMatrix matrix_;
  Context& context_;
};

}  // namespace trtstack::cpu
