// Rows times one weight: the work of a linear layer, and of each half of an expert.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backends/cpu/context.h"
#include "backends/cpu/packed_matrix.h"

namespace trtstack::cpu {

// What follows the product, as LinearOp describes.
struct Epilogue {
  const float* bias = nullptr;
  Activation activation = Activation::kIdentity;
  bool gated = false;
  std::optional<float> soft_cap;
  std::optional<GateClamp> clamp;  // only if gated
};

// Consecutive rows of two dense arrays, and of the context's scratch space.
struct ProjectedRows {
  const float* input;  // null if prepare() gathered the rows from elsewhere
  float* output;
  int count;
  int first_scratch_row;
  std::optional<int> first_adapted_row;  // among the context's AdaptedRows, if those apply
};

// Each input row is prepared once. The product then divides into items, each a band of rows times a
// panel of the weight, which any thread may compute in any order.
class Projection {
 public:
  // Each worker prepares so few rows for itself, which is quicker than waiting for another to.
  static constexpr int kMaxOwnRows = 4;

  // Reserves scratch space for rows below `max_rows`.
  Projection(const Weight& weight, const Epilogue& epilogue, std::size_t max_rows, bool gathers,
             Context& context);

  int input_width() const { return matrix_.columns; }
  int output_width() const { return matrix_.rows / (epilogue_.gated ? 2 : 1); }

  std::span<const std::byte> weight_bytes() const {
    return {matrix_.data, matrix_.panel_bytes * matrix_.num_panels()};
  }

  bool needs_preparing() const { return matrix_.is_integer() || copies_input_; }
  void prepare(const float* x, const ProjectedRows& rows, int row) const;

  int num_items(int num_rows) const;
  // The fewest items worth handing to a thread.
  int grain(int num_rows) const;
  void compute(const ProjectedRows& rows, int first_item, int end_item) const;

  // As compute(), for at most kMaxOwnRows rows that nobody has prepared. input_of(row) finds one.
  template <class InputOf>
  void prepare_and_compute(ProjectedRows rows, const InputOf& input_of, int first_item,
                           int end_item, int worker) const {
    rows.first_scratch_row = worker * kMaxOwnRows;
    OwnInput& held = context_.own_inputs[worker];
    if (const OwnInput wanted{this, context_.step.number}; held != wanted) {
      for (int row = 0; row < rows.count; ++row) prepare(input_of(row), rows, row);
      held = wanted;
    }
    compute(rows, first_item, end_item);
  }

 private:
  // Some input rows times some panels.
  struct Patch {
    int first_row;  // of the scratch space
    int num_rows;
    int first_panel;
    int num_panels;
    std::optional<int> first_adapted_row;
  };

  // Where a patch's products go.
  struct Products {
    float* data;
    std::ptrdiff_t stride;
  };

  int band_multiple() const;
  int band_rows(int num_rows) const;
  float* copied_row(std::ptrdiff_t row) const;
  ActivationBlock* quantized_band(std::ptrdiff_t first_row) const;  // [block, row of the band]
  float* group_sums(std::ptrdiff_t row) const;

  const float* copy_row(const float* x, int row) const;
  void quantize_row(const float* x, ActivationBlock* blocks, int stride) const;
  void sum_groups(const ActivationBlock* blocks, int stride, float* sums) const;

  void compute(const Patch& patch, const float* input, float* output) const;
  static AdaptedRows::Piece piece_of(const Patch& patch, Products y);
  void multiply_integers(const Patch& patch, Products y) const;
  void add_group_offsets(const Patch& patch, Products y) const;
  void multiply_floats(const Patch& patch, const float* x, Products y) const;
  void multiply_groups(FloatProduct product) const;
  int width_of(const Patch& patch) const;
  void adjust(const Patch& patch, Products products) const;
  void activate(const Patch& patch, Products y, float* output) const;

  PackedMatrix matrix_;
  Epilogue epilogue_;
  std::vector<std::int32_t> permutation_;  // a copy: indices from a changed file could crash a step
  const float* pre_quant_scale_;
  bool rounds_to_pairs_;  // then a copied row holds them, in its first half
  bool mixes_input_;
  bool copies_input_;
  Context& context_;
  int max_band_rows_ = 0;
};

}  // namespace trtstack::cpu
