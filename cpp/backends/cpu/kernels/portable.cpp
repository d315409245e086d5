// The reference kernels: plain C++ that runs on any processor.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <numeric>

#include "backends/cpu/kernels/encoder_kernels.h"
#include "backends/cpu/kernels/kernel_set.h"
#include "backends/cpu/number_formats.h"
#include "backends/cpu/packed_matrix.h"

namespace trtstack::cpu {
namespace {

// Unlike std::max, this keeps a NaN from either side.
float larger(float a, float b) { return a > b || std::isnan(a) ? a : b; }

void quantize(const Quantization& work) {
  const int part_columns = kBlockColumns / (work.element == DataType::kNvfp4 ? 2 : 1);
  for (int b = 0; b < work.num_blocks; ++b) {
    const float* x = work.x + b * kBlockColumns;
    float largest = 0;
    for (int c = 0; c < kBlockColumns; ++c) largest = larger(largest, std::abs(x[c]));
    const float inverse = 127 / largest;
    const bool representable = std::isfinite(largest) && std::isfinite(inverse);
    ActivationBlock& block = work.blocks[b * work.block_stride];
    block = {.scale = largest / 127};
    for (int c = 0; c < kBlockColumns; ++c) {
      block.values[c] = static_cast<std::int8_t>(representable ? std::rint(x[c] * inverse) : 0);
      block.corrections[c / part_columns] -= level_offset(work.element) * block.values[c];
    }
  }
}

// Adds the products of one row of a panel's block with that block of every row of x.
template <DataType Element>
void add_block_row(const WeightBlock<Element>& block, int row, const ActivationBlock* x, float* y,
                   const IntegerProduct& product) {
  constexpr int kPartColumns = kBlockColumns / WeightBlock<Element>::kParts;
  for (int first = 0; first < kBlockColumns; first += kPartColumns) {
    std::array<std::int16_t, kPartColumns> weights{};
    for (int c = 0; c < kPartColumns; ++c) {
      weights[c] = integer_at(block, product.levels, row, first + c);
    }
    const float scale = scale_at(block, row, first);
    for (int r = 0; r < product.num_rows; ++r) {
      int dot = 0;
      for (int c = 0; c < kPartColumns; ++c) dot += weights[c] * x[r].values[first + c];
      y[r * product.y_stride] += static_cast<float>(dot) * (scale * x[r].scale);
    }
  }
}

void multiply_integers(const IntegerProduct& product) {
  for (int r = 0; r < product.num_rows; ++r) {
    std::fill_n(product.y + r * product.y_stride, product.num_panels * kPanelRows, 0.0F);
  }
  visit_block_type(product.element, [&]<DataType Element> {
    const auto* block = static_cast<const WeightBlock<Element>*>(product.panels);
    for (int p = 0; p < product.num_panels; ++p) {
      for (int b = 0; b < product.num_blocks; ++b, ++block) {
        for (int i = 0; i < kPanelRows; ++i) {
          add_block_row(*block, i, product.x + b * product.num_rows, product.y + p * kPanelRows + i,
                        product);
        }
      }
    }
  });
}

template <class Element>
void multiply_panel(const Element* panel, float* y, const FloatProduct& product) {
  for (int r = 0; r < product.num_rows && !product.accumulate; ++r) {
    std::fill_n(y + r * product.y_stride, kPanelRows, 0.0F);
  }
  std::array<float, kPanelRows> scales;
  scales.fill(1);
  if (product.is_scaled) {
    std::memcpy(scales.data(), panel - sizeof(scales) / sizeof(Element), sizeof(scales));
  }
  for (int c = 0; c < product.num_columns; ++c) {
    const int width = product.is_paired ? 2 : 1;
    const Element* column = panel + (c - c % width) * product.column_stride + c % width;
    std::array<float, kPanelRows> weights;
    for (int i = 0; i < kPanelRows; ++i)
      weights[i] = static_cast<float>(column[i * width]) * scales[i];
    for (int r = 0; r < product.num_rows; ++r) {
      const float x = product.x[r * product.x_stride + c];
      for (int i = 0; i < kPanelRows; ++i) y[r * product.y_stride + i] += x * weights[i];
    }
  }
}

void multiply_floats(const FloatProduct& product) {
  const auto multiply = [&]<class Element>(Element) {
    for (int p = 0; p < product.num_panels; ++p) {
      multiply_panel(static_cast<const Element*>(product.panels) + p * product.panel_stride,
                     product.y + p * kPanelRows, product);
    }
  };
  if (product.element == DataType::kInt8) return multiply(std::int8_t{});
  visit_float_type(product.element, multiply);
}

void multiply_lone_rows(const LoneProducts& products) {
  for (int r = 0; r < products.num_rows; ++r) {
    const LoneProducts::Row& row = products.rows[r];
    multiply_floats({.element = products.element,
                     .panels = row.panel,
                     .panel_stride = 0,
                     .column_stride = kPanelRows,
                     .num_panels = 1,
                     .num_columns = products.num_columns,
                     .x = row.x,
                     .x_stride = 0,
                     .num_rows = 1,
                     .y = row.y,
                     .y_stride = 0});
    for (int i = 0; i < kPanelRows; ++i) row.y[i] *= row.scale;
  }
}

float apply(Activation activation, float x) {
  constexpr float kSqrtTwoOverPi = std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  switch (activation) {
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kGeluTanh:
      return 0.5F * x * (1 + std::tanh(kSqrtTwoOverPi * (x + 0.044715F * x * x * x)));
    case Activation::kGelu:
      return 0.5F * x * std::erfc(-x / std::numbers::sqrt2_v<float>);
    case Activation::kRelu:
      return larger(x, 0);
    case Activation::kSquaredRelu:
      return larger(x, 0) * larger(x, 0);
    case Activation::kSigmoid:
      return 1 / (1 + std::exp(-x));
    case Activation::kIdentity:
      break;
  }
  return x;
}

void activate(const Activations& work) {
  for (int r = 0; r < work.num_rows; ++r) {
    const float* y = work.y + r * work.y_stride;
    float* output = work.output + r * work.output_stride;
    for (int i = 0; i < work.count; ++i) {
      output[i] = work.gated ? apply(work.activation, y[2 * i]) * y[2 * i + 1]
                             : apply(work.activation, y[i]);
    }
  }
}

void normalize(NormKind kind, const float* x, int count, float epsilon, const float* scale,
               float* output) {
  const double mean = kind == NormKind::kLayer ? std::accumulate(x, x + count, 0.0) / count : 0;
  double squares = 0;
  for (int i = 0; i < count; ++i) squares += (x[i] - mean) * (x[i] - mean);
  const double inverse = 1 / std::sqrt(squares / count + epsilon);
  for (int i = 0; i < count; ++i)
    output[i] = static_cast<float>((x[i] - mean) * inverse * scale[i]);
}

void convolve(const Convolution& work) {
  for (int i = 0; i < work.count; ++i) {
    float sum = work.bias[i];
    for (int j = 0; j < Convolution::kTaps; ++j) sum += work.taps[j][i] * work.inputs[j][i];
    work.output[i] = apply(work.activation, sum);
  }
}

void scan(const ScanTile& tile) {
  const std::ptrdiff_t width = tile.num_columns;
  const std::ptrdiff_t size = tile.key_size;
  for (int column = 0; column < width; ++column) {
    const float* source = tile.source + column;
    float* state = tile.state + column;
    for (int token = 0; token < tile.num_tokens; ++token, source = state) {
      const float* q = tile.queries_and_keys + 2 * size * token;
      const float* k = q + size;
      const auto [decay, strength] = tile.rates[token];
      const float value = tile.values[token * tile.value_stride + column];
      float recalled = 0;
      for (int i = 0; i < size && tile.recalls; ++i) recalled += source[i * width] * k[i];
      const float update = strength * (value - decay * recalled);
      float sum = tile.skip * value;
      for (int i = 0; i < size; ++i) {
        state[i * width] = decay * source[i * width] + k[i] * update;
        sum += state[i * width] * q[i];
      }
      tile.output[token * tile.output_stride + column] = sum;
    }
  }
}

void soft_cap(float* x, int count, float cap) {
  for (int i = 0; i < count; ++i) x[i] = cap * std::tanh(x[i] / cap);
}

float maximum(const float* x, int count) {
  float largest = -std::numeric_limits<float>::infinity();
  for (int i = 0; i < count; ++i) largest = larger(largest, x[i]);
  return largest + 0.0F;
}

float exponentiate(const float* x, int count, float shift, float* output) {
  double sum = 0;
  for (int i = 0; i < count; ++i) {
    output[i] = std::exp(x[i] - shift);
    sum += output[i];
  }
  return static_cast<float>(sum);
}

}  // namespace

namespace portable {
extern const Probes kProbes;
}

const KernelSet kPortableKernels{
    .name = "portable",
    .rounding = "portable",
    .quantize = quantize,
    .multiply_integers = multiply_integers,
    .multiply_floats = multiply_floats,
    .multiply_lone_rows = multiply_lone_rows,
    .activate = activate,
    .normalize = normalize,
    .soft_cap = soft_cap,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .convolve = convolve,
    .scan = scan,
    .probes = &portable::kProbes,
    .words = &kPortableWordKernels,
    .encoder = &kPortableEncoderKernels,
};

}  // namespace trtstack::cpu
