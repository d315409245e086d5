#include "backends/cpu/projection.h"

#include <algorithm>
#include <array>

#include "backends/cpu/kernels/encoder_kernels.h"

namespace trtstack::cpu {
namespace {

// A band of input rows stays in the L2 cache while the weight streams past it.
constexpr std::size_t kBandBytes = 192UL * 1024;
constexpr int kMinBandRows = 48;
constexpr int kMaxIntegerBandRows = 96;  // whose sums stay in the L1 cache
// The kernels do best with rows in multiples of these, and with panels in pairs or fours.
constexpr int kFloatTileRows = 6;
constexpr int kIntegerTileRows = 16;
// Panels whose products are finished (scaled, biased and activated) together.
constexpr int kPatchPanels = 4;
constexpr int kMaxPatchProducts = kMaxProductRows * kPatchPanels * kPanelRows;
static_assert(kMaxStreamedRows * kStreamedPanels * kPanelRows <= kMaxPatchProducts);
// Narrower patches are slower, but with fewer than these a thread would idle at the end of a loop.
constexpr int kAmplePatchesPerThread = 6;
constexpr int kAmpleStreamedPatchesPerThread = 3;
// The least work worth handing to a thread, in bytes of weight times input rows.
constexpr std::size_t kMinTaskBytes = 16UL * 1024;
// How far ahead of its reading a thread prefetches when few rows make it wait on memory.
constexpr std::ptrdiff_t kStreamDistance = 2048;
constexpr int kMaxStreamingRows = 4;

int patch_panels(const PackedMatrix& matrix, int band_rows) {
  return matrix.is_integer() && band_rows <= kMaxStreamedRows ? kStreamedPanels : kPatchPanels;
}

void mix_columns(float* x, int count) {
  for (int distance = kMixedStride; distance < kMixedColumns; distance *= 2) {
    for (float* first = x; first < x + count; first += 2 * distance) {
      for (int i = 0; i < distance; ++i) {
        const float difference = first[i] - first[i + distance];
        first[i] += first[i + distance];
        first[i + distance] = difference;
      }
    }
  }
}

}  // namespace

Projection::Projection(const Weight& weight, const Epilogue& epilogue, std::size_t max_rows,
                       bool gathers, Context& context)
    : matrix_(weight, *context.memory),
      epilogue_(epilogue),
      pre_quant_scale_(context.memory->address<float>(weight.pre_quant_scale)),
      rounds_to_pairs_(matrix_.is_paired && context.kernels.pairs.multiply != nullptr),
      mixes_input_(weight.activations == ActivationFormat::kInt8Mixed),
      copies_input_(weight.permutation || mixes_input_ || rounds_to_pairs_ ||
                    pre_quant_scale_ != nullptr || (gathers && !matrix_.is_integer())),
      context_(context) {
  if (const auto* permutation = context.memory->address<std::int32_t>(weight.permutation)) {
    permutation_.assign(permutation, permutation + matrix_.columns);
  }
  context.multiplies_pairs |= rounds_to_pairs_;
  max_rows = std::max(max_rows, std::size_t{kMaxOwnRows} * context.pool.size());
  if (copies_input_) {
    context.transformed_input.reserve(context.host_memory, max_rows * matrix_.columns);
  }
  if (matrix_.group_offsets != nullptr) {
    context.group_sums.reserve(context.host_memory, max_rows * matrix_.num_groups);
  }
  std::size_t row_bytes = (rounds_to_pairs_ ? 2 : sizeof(float)) * matrix_.columns;
  if (matrix_.is_integer()) {
    row_bytes = sizeof(ActivationBlock) * matrix_.num_blocks();
    context.quantized_input.reserve(context.host_memory, max_rows * matrix_.num_blocks());
  }
  max_band_rows_ =
      std::clamp(round_up(static_cast<int>(kBandBytes / row_bytes), band_multiple()), kMinBandRows,
                 matrix_.is_integer() ? kMaxIntegerBandRows : kMaxProductRows);
}

void Projection::prepare(const float* x, const ProjectedRows& rows, int row) const {
  if (copies_input_) x = copy_row(x, rows.first_scratch_row + row);
  if (!matrix_.is_integer()) return;
  const int band = band_rows(rows.count);
  const int first = row / band * band;
  const int stride = std::min(band, rows.count - first);
  ActivationBlock* blocks = quantized_band(rows.first_scratch_row + first) + (row - first);
  quantize_row(x, blocks, stride);
  if (matrix_.group_offsets != nullptr) {
    sum_groups(blocks, stride, group_sums(rows.first_scratch_row + row));
  }
}

int Projection::band_multiple() const {
  return matrix_.is_integer() ? kIntegerTileRows : kFloatTileRows;
}

int Projection::band_rows(int num_rows) const {
  if (num_rows <= max_band_rows_) return num_rows;
  return round_up(ceil_div(num_rows, ceil_div(num_rows, max_band_rows_)), band_multiple());
}

int Projection::num_items(int num_rows) const {
  return ceil_div(num_rows, band_rows(num_rows)) * matrix_.num_panels();
}

int Projection::grain(int num_rows) const {
  const auto least = static_cast<int>(kMinTaskBytes / (matrix_.panel_bytes * band_rows(num_rows)));
  int panels = patch_panels(matrix_, band_rows(num_rows));
  const int ample =
      context_.pool.size() *
      (panels == kStreamedPanels ? kAmpleStreamedPatchesPerThread : kAmplePatchesPerThread);
  while (panels > 2 && num_items(num_rows) < ample * panels) panels /= 2;
  return round_up(least + 1, panels);
}

void Projection::compute(const ProjectedRows& rows, int first_item, int end_item) const {
  const int band = band_rows(rows.count);
  const int num_panels = matrix_.num_panels();
  for (int item = first_item; item < end_item;) {
    const int row = item / num_panels * band;
    const int panel = item % num_panels;
    const int panels = std::min({patch_panels(matrix_, band), num_panels - panel, end_item - item});
    Patch patch{rows.first_scratch_row + row, std::min(band, rows.count - row), panel, panels};
    if (rows.first_adapted_row) patch.first_adapted_row = *rows.first_adapted_row + row;
    const float* input =
        rows.input == nullptr ? nullptr : rows.input + std::ptrdiff_t{row} * input_width();
    compute(patch, input, rows.output + std::ptrdiff_t{row} * output_width());
    item += panels;
  }
}

float* Projection::copied_row(std::ptrdiff_t row) const {
  return context_.transformed_input.data() + row * matrix_.columns;
}

ActivationBlock* Projection::quantized_band(std::ptrdiff_t first_row) const {
  return context_.quantized_input.data() + first_row * matrix_.num_blocks();
}

float* Projection::group_sums(std::ptrdiff_t row) const {
  return context_.group_sums.data() + row * matrix_.num_groups;
}

const float* Projection::copy_row(const float* x, int row) const {
  float* copy = copied_row(row);
  if (!permutation_.empty()) {
    for (int c = 0; c < matrix_.columns; ++c) copy[c] = x[permutation_[c]];
  } else {
    std::copy_n(x, matrix_.columns, copy);
  }
  if (pre_quant_scale_ != nullptr) {
    for (int c = 0; c < matrix_.columns; ++c) copy[c] *= pre_quant_scale_[c];
  }
  if (mixes_input_) mix_columns(copy, matrix_.columns);
  if (rounds_to_pairs_) context_.kernels.pairs.round(copy, matrix_.columns, copy);
  return copy;
}

void Projection::quantize_row(const float* x, ActivationBlock* blocks, int stride) const {
  const int whole_blocks = matrix_.columns / kBlockColumns;
  context_.kernels.quantize({matrix_.element, x, whole_blocks, blocks, stride});
  if (whole_blocks == matrix_.num_blocks()) return;
  std::array<float, kBlockColumns> padded{};
  std::copy(x + whole_blocks * kBlockColumns, x + matrix_.columns, padded.begin());
  context_.kernels.quantize({matrix_.element, padded.data(), 1, blocks + whole_blocks * stride});
}

// Of the inputs as they were rounded, so that a weight at its zero point adds nothing.
void Projection::sum_groups(const ActivationBlock* blocks, int stride, float* sums) const {
  const int blocks_per_group = matrix_.num_blocks() / matrix_.num_groups;
  for (std::ptrdiff_t group = 0; group < matrix_.num_groups; ++group) {
    float sum = 0;
    for (int b = 0; b < blocks_per_group; ++b) {
      const ActivationBlock& block = blocks[(group * blocks_per_group + b) * stride];
      sum += block.scale * static_cast<float>(block.corrections[0]);
    }
    sums[group] = sum / static_cast<float>(-level_offset(matrix_.element));
  }
}

void Projection::compute(const Patch& patch, const float* input, float* output) const {
  alignas(64) std::array<float, kMaxPatchProducts> products;
  // Stores from inside the kernel wait for their cache lines while the next tile is computed.
  const bool in_place = !epilogue_.gated && epilogue_.activation == Activation::kIdentity &&
                        (patch.first_panel + patch.num_panels) * kPanelRows <= matrix_.rows;
  const Products y = in_place
                         ? Products{output + patch.first_panel * kPanelRows, output_width()}
                         : Products{products.data(), std::ptrdiff_t{patch.num_panels} * kPanelRows};
  if (matrix_.is_integer()) {
    multiply_integers(patch, y);
    if (matrix_.group_offsets != nullptr) add_group_offsets(patch, y);
  } else {
    multiply_floats(patch, copies_input_ ? copied_row(patch.first_row) : input, y);
  }
  adjust(patch, y);
  if (!in_place) activate(patch, y, output);
}

AdaptedRows::Piece Projection::piece_of(const Patch& patch, Products y) {
  return {patch.first_adapted_row.value_or(0), patch.num_rows, patch.first_panel * kPanelRows,
          patch.num_panels * kPanelRows,       y.data,         y.stride};
}

void Projection::multiply_integers(const Patch& patch, Products y) const {
  AdaptedRows::Addresses upcoming;
  const int num_upcoming =
      patch.first_adapted_row ? context_.adapted.list_upcoming(
                                    piece_of(patch, y), matrix_.num_panels() * kPanelRows, upcoming)
                              : 0;
  context_.kernels.multiply_integers({
      .element = matrix_.element,
      .panels = matrix_.panel(patch.first_panel),
      .levels = matrix_.levels.data(),
      .num_panels = patch.num_panels,
      .num_blocks = matrix_.num_blocks(),
      .x = quantized_band(patch.first_row),
      .num_rows = patch.num_rows,
      .y = y.data,
      .y_stride = y.stride,
      .upcoming = upcoming.data(),
      .num_upcoming = num_upcoming,
  });
}

void Projection::add_group_offsets(const Patch& patch, Products y) const {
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
      .y = y.data,
      .y_stride = y.stride,
      .accumulate = true,
      .prefetch_distance = std::ptrdiff_t{sizeof(float)} * panel_size * patch.num_panels,
  });
}

void Projection::multiply_floats(const Patch& patch, const float* x, Products y) const {
  const auto panel_bytes = static_cast<std::ptrdiff_t>(matrix_.panel_bytes);
  const auto* panels = static_cast<const std::byte*>(matrix_.panel(patch.first_panel));
  FloatProduct product{
      .element = matrix_.element,
      .panels = panels,
      .panel_stride =
          matrix_.has_float_groups() ? panel_bytes : std::ptrdiff_t{kPanelRows} * matrix_.columns,
      .column_stride = kPanelRows,
      .num_panels = patch.num_panels,
      .num_columns = matrix_.columns,
      .x = x,
      .x_stride = matrix_.columns,
      .num_rows = patch.num_rows,
      .y = y.data,
      .y_stride = y.stride,
      .accumulate = false,
      .prefetch_distance = panel_bytes * patch.num_panels,
      .is_paired = matrix_.is_paired,
  };
  const auto multiply =
      rounds_to_pairs_ ? context_.kernels.pairs.multiply : context_.kernels.multiply_floats;
  if (rounds_to_pairs_) {
    product.panel_stride /= 2;
    product.num_columns /= 2;
  }
  if (matrix_.has_float_groups()) return multiply_groups(product);
  if (patch.num_rows > kMaxStreamingRows || panel_bytes <= kStreamDistance) {
    return multiply(product);
  }
  // Each panel is prefetched a little ahead, until that reaches its end and turns to the next
  // patch.
  const auto last_columns = static_cast<int>(kStreamDistance * product.num_columns / panel_bytes);
  FloatProduct rest = product;
  product.num_columns -= last_columns;
  product.prefetch_distance = kStreamDistance;
  multiply(product);
  rest.panels = panels + panel_bytes - kStreamDistance;
  rest.x += product.num_columns;
  rest.num_columns = last_columns;
  rest.accumulate = true;
  rest.prefetch_distance += kStreamDistance - panel_bytes;
  multiply(rest);
}

// Each group prefetches the next, and the last one the first of the next patch.
void Projection::multiply_groups(FloatProduct product) const {
  const std::ptrdiff_t group_bytes = product.panel_stride / matrix_.num_groups;
  const std::ptrdiff_t next_patch = product.prefetch_distance - product.panel_stride + group_bytes;
  const auto* codes = static_cast<const std::byte*>(product.panels) + kGroupScaleBytes;
  product.num_columns /= matrix_.num_groups;
  product.is_scaled = true;
  for (int group = 0; group < matrix_.num_groups; ++group, product.x += product.num_columns) {
    product.panels = codes + group * group_bytes;
    product.accumulate = group > 0;
    product.prefetch_distance = group + 1 < matrix_.num_groups ? group_bytes : next_patch;
    context_.kernels.multiply_floats(product);
  }
}

int Projection::width_of(const Patch& patch) const {
  return std::min(patch.num_panels * kPanelRows, matrix_.rows - patch.first_panel * kPanelRows);
}

void Projection::adjust(const Patch& patch, Products products) const {
  const int first = patch.first_panel * kPanelRows;
  const int count = width_of(patch);
  for (int r = 0; matrix_.row_scales != nullptr && r < patch.num_rows; ++r) {
    float* y = products.data + r * products.stride;
    for (int i = 0; i < count; ++i) y[i] *= matrix_.row_scales[first + i];
  }
  if (patch.first_adapted_row) context_.adapted.expand(piece_of(patch, products));
  if (epilogue_.bias == nullptr && !epilogue_.soft_cap) return;
  for (int r = 0; r < patch.num_rows; ++r) {
    float* y = products.data + r * products.stride;
    if (epilogue_.bias != nullptr) {
      for (int i = 0; i < count; ++i) y[i] += epilogue_.bias[first + i];
    }
    if (epilogue_.soft_cap) context_.kernels.soft_cap(y, count, *epilogue_.soft_cap);
  }
}

void Projection::activate(const Patch& patch, Products y, float* output) const {
  const int per_output = epilogue_.gated ? 2 : 1;
  for (int r = 0; epilogue_.clamp && r < patch.num_rows; ++r) {
    const auto [limit, alpha, up_offset] = *epilogue_.clamp;
    float* pairs = y.data + r * y.stride;
    for (int i = 0, count = width_of(patch); i < count; i += 2) {
      pairs[i] = std::min(pairs[i], limit) * alpha;
      pairs[i + 1] = (std::clamp(pairs[i + 1], -limit, limit) + up_offset) / alpha;
    }
  }
  context_.kernels.activate({
      .activation = epilogue_.activation,
      .gated = epilogue_.gated,
      .y = y.data,
      .y_stride = y.stride,
      .num_rows = patch.num_rows,
      .count = width_of(patch) / per_output,
      .output = output + patch.first_panel * kPanelRows / per_output,
      .output_stride = output_width(),
  });
}

}  // namespace trtstack::cpu
