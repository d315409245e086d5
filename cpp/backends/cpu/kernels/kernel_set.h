// The inner loops that are worth writing for each instruction set.
//
// Every kernel computes each output by arithmetic that does not depend on how many rows or panels
// the call has. That is what keeps a token's bits independent of its batch and of the threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/engine/operations/norm.h"

namespace trtstack::cpu {

// Matrices are stored as panels of this many rows, whose outputs lie across the SIMD lanes.
inline constexpr int kPanelRows = 16;
// Integer weights and their activations have a scale for each block of this many columns.
inline constexpr int kBlockColumns = 32;
// A dot-product instruction sums this many adjacent columns into one 32-bit lane.
inline constexpr int kLaneColumns = 4;

// One block of one panel. Codes are unsigned: the value plus kOffset.
template <int Bits>
struct WeightBlock {
  static constexpr int kOffset = Bits == 4 ? 8 : 128;
  static constexpr int kLines = Bits;

  std::uint16_t scales[kPanelRows];  // float16
  // int8: line i holds columns 4i to 4i + 3. int4: its low nibbles hold columns 8i to 8i + 3, and
  // its high nibbles the next four.
  std::uint8_t codes[kLines][kPanelRows][kLaneColumns];
};

struct ActivationBlock {
  std::int8_t values[kBlockColumns];  // in [-127, 127]
  float scale;                        // not finite if an input was not
  // -8 * the sum of the values, which cancels the offset of a nibble. It fits in 16 bits, and a set
  // may leave the upper ones zero.
  std::int32_t nibble_correction;
};

// y[r, 16p + i] = sum over the blocks b of x[r, b] . row i of panels[p, b]
struct IntegerProduct {
  DataType element;    // int4 or int8
  const void* panels;  // WeightBlock [num_panels, num_blocks]
  int num_panels;
  int num_blocks;
  const ActivationBlock* x;  // [num_rows, num_blocks]
  int num_rows;
  float* y;
  std::ptrdiff_t y_stride;
};

// y[r, 16p + i] += x[r, c] * panels[p * panel_stride + c * column_stride + i], for c in order.
// Splitting the columns over several calls gives the same bits. Strides count elements.
struct FloatProduct {
  DataType element;  // float32, float16, bfloat16, float8_e4m3 or int8
  const void* panels;
  std::ptrdiff_t panel_stride;
  std::ptrdiff_t column_stride;
  int num_panels;
  int num_columns;
  const float* x;
  std::ptrdiff_t x_stride;
  int num_rows;
  float* y;
  std::ptrdiff_t y_stride;
  bool accumulate;  // false: y starts from zero
  // A hint: what will be read next lies this many bytes after what is being read.
  std::ptrdiff_t prefetch_distance;
};

// Rows of `count` outputs each, as LinearOp describes. A row of y is readable up to a whole panel.
struct Activations {
  Activation activation;
  bool gated;
  const float* y;
  std::ptrdiff_t y_stride;
  int num_rows;
  int count;
  float* output;
  std::ptrdiff_t output_stride;
};

// What measures the processor's ceilings.
struct Probes {
  struct Arithmetic {
    void (*run)(int rounds);  // touches no memory
    int operations_per_round;
  };

  // Reads whole cache lines. A distance of 0 leaves prefetching to the processor.
  void (*read)(const std::byte* data, std::size_t bytes, std::size_t prefetch_distance);
  Arithmetic floats;
  Arithmetic integers;
};

struct KernelSet {
  const char* name;
  const char* rounding;  // sets that have the same one give the same bits
  // Rounds whole blocks of x.
  void (*quantize)(const float* x, int num_blocks, ActivationBlock* blocks);
  void (*multiply_integers)(const IntegerProduct& product);
  void (*multiply_floats)(const FloatProduct& product);
  void (*activate)(const Activations& work);
  // output = norm(x) * scale. output may be x.
  void (*normalize)(NormKind kind, const float* x, int count, float epsilon, const float* scale,
                    float* output);
  // x = cap * tanh(x / cap)
  void (*soft_cap)(float* x, int count, float cap);
  // NaN if any value is. A zero is positive.
  float (*maximum)(const float* x, int count);
  // output = exp(x - shift), where x <= shift. Returns the sum. output may be x.
  float (*exponentiate)(const float* x, int count, float shift, float* output);
  const Probes* probes;
};

extern const KernelSet kPortableKernels;

// The sets that this processor can run, fastest first.
std::vector<const KernelSet*> supported_kernel_sets();

// The set that TRTSTACK_CPU_KERNELS names, or else the fastest.
const KernelSet& choose_kernel_set();

}  // namespace trtstack::cpu
