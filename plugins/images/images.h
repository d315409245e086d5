// The small kernels of images. Widths are multiples of 8, and everything is aligned to 16 bytes.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/half_type.h"

namespace trtstack::cuda {

// Row r takes the floats from features[places[r]] on, unless that place is negative.
struct ImageInputArguments {
  HalfType type = HalfType::kFloat16;
  int rows = 0;
  int width = 0;
  bool adds = false;  // them to the input
  const float* features = nullptr;
  const std::int32_t* places = nullptr;  // [rows]
  const void* input = nullptr;           // null for zeros
  void* output = nullptr;
};
void launch_image_input(const ImageInputArguments& arguments, cudaStream_t stream);

// An output row is the mean of `count` consecutive input rows.
struct MeanRowsArguments {
  HalfType type = HalfType::kFloat16;
  int rows = 0;  // of the output
  int width = 0;
  int count = 1;
  const void* input = nullptr;
  void* output = nullptr;
};
void launch_mean_rows(const MeanRowsArguments& arguments, cudaStream_t stream);

struct ClipArguments {
  HalfType type = HalfType::kFloat16;
  int rows = 0;
  int width = 0;
  float lowest = 0;
  float highest = 0;
  const void* input = nullptr;
  void* output = nullptr;
};
void launch_clip(const ClipArguments& arguments, cudaStream_t stream);

// As launch_rope_table(), but a token has three positions, and each pair turns by one of them.
struct AxisRopeArguments {
  static constexpr int kMaxPairs = 256;

  int rows = 0;
  int pairs = 0;
  float magnitude = 1;
  const std::int32_t* positions = nullptr;  // [rows, 3]
  const float* inverse_frequencies = nullptr;
  float* table = nullptr;
  std::uint32_t axes[kMaxPairs / 16] = {};  // two bits for each pair

  void set_axis(unsigned pair, unsigned axis) { axes[pair / 16] |= axis << (pair % 16 * 2); }
};
void launch_axis_rope_table(const AxisRopeArguments& arguments, cudaStream_t stream);

}  // namespace trtstack::cuda
