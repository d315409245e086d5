// A linear layer: bands of input rows times panels of the weight, shared among the threads.
#include <algorithm>
#include <array>

#include "backends/cpu/operations.h"
#include "backends/cpu/packed_matrix.h"

namespace trtstack::cpu {
namespace {

// A band of input rows stays in the L2 cache while the weight streams past it.
constexpr std::size_t kBandBytes = 192UL * 1024;
constexpr int kMinBandRows = 48;
constexpr int kMaxBandRows = 120;
// Panels whose products are finished (scaled, biased and activated) together.
constexpr int kPatchPanels = 4;
constexpr int kPatchWidth = kPatchPanels * kPanelRows;
// The least work worth handing to a thread, in bytes of weight times input rows.
constexpr std::size_t kMinTaskBytes = 16UL * 1024;
// How far ahead of its reading a thread prefetches when few rows make it wait on memory.
constexpr std::ptrdiff_t kStreamDistance = 1024;
constexpr int kMaxStreamingRows = 6;

// Some input rows times some panels.
struct Patch {
  int first_row;
  int num_rows;
  int first_panel;
  int num_panels;
};

class Linear {
 public:
  Linear(const LinearOp& op, Context& context)
      : op_(op),
        matrix_(op.weight, *context.memory),
        bias_(context.memory->address<float>(op.bias)),
        permutation_(context.memory->address<std::int32_t>(op.weight.permutation)),
        pre_quant_scale_(context.memory->address<float>(op.weight.pre_quant_scale)),
        context_(context) {
    const std::size_t max_rows = context.memory->arena_rows;
    if (transforms_input()) {
      context.transformed_input.reserve(context.host_memory, max_rows * matrix_.columns);
    }
    if (matrix_.group_offsets != nullptr) {
      context.group_sums.reserve(context.host_memory, max_rows * matrix_.num_groups);
    }
    std::size_t row_bytes = sizeof(float) * matrix_.columns;
    if (matrix_.is_integer()) {
      row_bytes = sizeof(ActivationBlock) * matrix_.num_blocks();
      context.quantized_input.reserve(context.host_memory, max_rows * matrix_.num_blocks());
    }
    max_band_rows_ =
        std::clamp(static_cast<int>(kBandBytes / row_bytes), kMinBandRows, kMaxBandRows);
  }

  void operator()() const {
    const int num_rows = context_.step.num_rows(op_.input);
    if (num_rows == 0) return;
    if (matrix_.is_integer() || transforms_input()) {
      context_.for_rows(num_rows, matrix_.columns, [&](int row) { prepare_row(row); });
    }
    const int band_rows = ceil_div(num_rows, ceil_div(num_rows, max_band_rows_));
    const int num_panels = matrix_.num_panels();
    const auto grain = static_cast<int>(kMinTaskBytes / (matrix_.panel_bytes * band_rows)) + 1;
    const int num_items = ceil_div(num_rows, band_rows) * num_panels;
    context_.pool.for_ranges(num_items, grain, [&](int item, int end, int) {
      while (item < end) {
        const int row = item / num_panels * band_rows;
        const int panel = item % num_panels;
        const int panels = std::min({kPatchPanels, num_panels - panel, end - item});
        compute({row, std::min(band_rows, num_rows - row), panel, panels});
        item += panels;
      }
    });
  }

 private:
  ActivationBlock* quantized_row(std::ptrdiff_t row) const {
    return context_.quantized_input.data() + row * matrix_.num_blocks();
  }

  bool transforms_input() const { return permutation_ != nullptr || pre_quant_scale_ != nullptr; }

  // What the matrix multiplies.
  float* input_row(std::ptrdiff_t row) const {
    return transforms_input() ? context_.transformed_input.data() + row * matrix_.columns
                              : context_.row_of(op_.input, row);
  }

  float* group_sums(std::ptrdiff_t row) const {
    return context_.group_sums.data() + row * matrix_.num_groups;
  }

  void prepare_row(int row) const {
    if (transforms_input()) transform_row(row);
    if (matrix_.is_integer()) quantize_row(row);
    if (matrix_.group_offsets != nullptr) sum_groups(row);
  }

  void transform_row(int row) const {
    const float* x = context_.row_of(op_.input, row);
    float* output = input_row(row);
    if (permutation_ != nullptr) {
      for (int c = 0; c < matrix_.columns; ++c) output[c] = x[permutation_[c]];
      x = output;
    }
    if (pre_quant_scale_ != nullptr) {
      for (int c = 0; c < matrix_.columns; ++c) output[c] = x[c] * pre_quant_scale_[c];
    }
  }

  // Of the inputs as they were rounded, so that a weight at its zero point adds nothing.
  void sum_groups(int row) const {
    const int blocks_per_group = matrix_.num_blocks() / matrix_.num_groups;
    const ActivationBlock* block = quantized_row(row);
    for (int group = 0; group < matrix_.num_groups; ++group) {
      float sum = 0;
      for (int b = 0; b < blocks_per_group; ++b, ++block) {
        sum += block->scale * static_cast<std::int16_t>(block->nibble_correction);
      }
      group_sums(row)[group] = sum / -8;
    }
  }

  void quantize_row(int row) const {
    const float* x = input_row(row);
    const int whole_blocks = matrix_.columns / kBlockColumns;
    context_.kernels.quantize(x, whole_blocks, quantized_row(row));
    if (whole_blocks == matrix_.num_blocks()) return;
    std::array<float, kBlockColumns> padded{};
    std::copy(x + whole_blocks * kBlockColumns, x + matrix_.columns, padded.begin());
    context_.kernels.quantize(padded.data(), 1, quantized_row(row) + whole_blocks);
  }

  void compute(const Patch& patch) const {
    alignas(64) std::array<float, std::size_t{kMaxBandRows} * kPatchWidth> products;
    if (matrix_.is_integer()) {
      multiply_integers(patch, products.data());
      if (matrix_.group_offsets != nullptr) add_group_offsets(patch, products.data());
    } else {
      multiply_floats(patch, products.data());
    }
    for (int r = 0; r < patch.num_rows; ++r) {
      finish_row(patch, patch.first_row + r, &products[r * kPatchWidth]);
    }
  }

  void multiply_integers(const Patch& patch, float* y) const {
    context_.kernels.multiply_integers({
        .element = matrix_.element,
        .panels = matrix_.panel(patch.first_panel),
        .num_panels = patch.num_panels,
        .num_blocks = matrix_.num_blocks(),
        .x = quantized_row(patch.first_row),
        .num_rows = patch.num_rows,
        .y = y,
        .y_stride = kPatchWidth,
    });
  }

  void add_group_offsets(const Patch& patch, float* y) const {
    const std::ptrdiff_t panel_size = std::ptrdiff_t{kPanelRows} * matrix_.num_groups;
    context_.kernels.multiply_floats({
        .element = DataType::kFloat32,
        .panels = matrix_.group_offsets + patch.first_panel * panel_size,
        .panel_stride = panel_size,
        .column_stride = kPanelRows,
        .num_panels = patch.num_panels,
        .num_columns = matrix_.num_groups,
        .x = group_sums(patch.first_row),
        .x_stride = matrix_.num_groups,
        .num_rows = patch.num_rows,
        .y = y,
        .y_stride = kPatchWidth,
        .accumulate = true,
        .prefetch_distance = std::ptrdiff_t{sizeof(float)} * panel_size * patch.num_panels,
    });
  }

  void multiply_floats(const Patch& patch, float* y) const {
    const auto next_panels = static_cast<std::ptrdiff_t>(matrix_.panel_bytes * patch.num_panels);
    context_.kernels.multiply_floats({
        .element = matrix_.element,
        .panels = matrix_.panel(patch.first_panel),
        .panel_stride = std::ptrdiff_t{kPanelRows} * matrix_.columns,
        .column_stride = kPanelRows,
        .num_panels = patch.num_panels,
        .num_columns = matrix_.columns,
        .x = input_row(patch.first_row),
        .x_stride = op_.input.width,
        .num_rows = patch.num_rows,
        .y = y,
        .y_stride = kPatchWidth,
        .accumulate = false,
        .prefetch_distance = patch.num_rows <= kMaxStreamingRows ? kStreamDistance : next_panels,
    });
  }

  void finish_row(const Patch& patch, int row, float* y) const {
    const int first = patch.first_panel * kPanelRows;
    const int count = std::min(patch.num_panels * kPanelRows, matrix_.rows - first);
    if (matrix_.row_scales != nullptr) {
      for (int i = 0; i < count; ++i) y[i] *= matrix_.row_scales[first + i];
    }
    if (bias_ != nullptr) {
      for (int i = 0; i < count; ++i) y[i] += bias_[first + i];
    }
    const int per_output = op_.gated ? 2 : 1;
    context_.kernels.activate(op_.activation, op_.gated, y, count / per_output,
                              context_.row_of(op_.output, row) + first / per_output);
  }

  LinearOp op_;
  PackedMatrix matrix_;
  const float* bias_;
  const std::int32_t* permutation_;
  const float* pre_quant_scale_;
  Context& context_;
  int max_band_rows_ = 0;
};

}  // namespace

Kernel bind_linear(const LinearOp& op, Context& context) { return Linear(op, context); }

}  // namespace trtstack::cpu
