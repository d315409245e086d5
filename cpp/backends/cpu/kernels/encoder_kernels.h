// Kernels for models that read whole texts at once, and so always have many rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/kernel_set.h"

namespace trtstack::cpu {

// Some queries of one head attend to all keys of their text, as EncoderAttentionOp describes.
struct HeadAttention {
  static constexpr int kKeyMultiple = 8;

  int head_size;
  float scale;
  bool in_int16;
  int num_queries;
  int num_keys;
  const float* queries;
  const float* keys;
  const float* values;
  std::ptrdiff_t stride;  // of those three
  float* output;
  std::ptrdiff_t output_stride;
  float* scratch;  // [2, num_keys rounded up to kKeyMultiple, head_size]
};

struct EncoderKernels {
  void (*attend)(const HeadAttention& head);
};

extern const EncoderKernels kPortableEncoderKernels;

// ActivationFormat::kInt8Mixed: in each run of kMixedColumns, those that lie kMixedStride apart are
// multiplied by Sylvester's Hadamard matrix of ones and minus ones.
inline constexpr int kMixedTerms = 8;
inline constexpr int kMixedStride = 16;
inline constexpr int kMixedColumns = kMixedTerms * kMixedStride;
inline constexpr int kMaxMixedColumns = 1U << 16U;  // whose sum fits in 32 bits

struct RoundedRow {
  float scale;              // not finite if an input was not
  std::int32_t correction;  // as in ActivationBlock
};

// y[r, n] = activation(x[r] . weight[n] * rows[r].scale * scales[n] + bias[n])
struct MixedProduct {
  static constexpr int kMaxRows = 96;
  static constexpr int kPanelMultiple = 4;

  const void* panels;  // WeightBlock<kInt8> [all panels, blocks], whose own scales are 1
  int first_panel;
  int end_panel;
  int num_columns;
  const float* scales;
  const float* bias;  // or null
  bool has_gelu;
  const std::int8_t* x;  // [num_rows, num_columns]
  const RoundedRow* rows;
  int num_rows;
  float* y;
  std::ptrdiff_t y_stride;
};

struct MixedKernels {
  // Mixes one row, and rounds it with one scale. `scratch` is as long.
  RoundedRow (*round)(const float* x, int count, float* scratch, std::int8_t* values);
  void (*multiply)(const MixedProduct& product);
};

}  // namespace trtstack::cpu
