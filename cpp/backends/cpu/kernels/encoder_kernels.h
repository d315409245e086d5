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

}  // namespace trtstack::cpu
