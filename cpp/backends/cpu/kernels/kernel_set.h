// The inner loops that are worth writing for each instruction set.
//
// Every kernel computes each output by arithmetic that does not depend on how many rows or panels
// the call has. That is what keeps a token's bits independent of its batch and of the threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "backends/cpu/kernels/word_attention.h"
#include "runtime/engine/operations/norm.h"

namespace trtstack::cpu {

// Matrices are stored as panels of this many rows, whose outputs lie across the SIMD lanes.
inline constexpr int kPanelRows = 16;
// Integer weights and their activations have a scale for each block of this many columns.
inline constexpr int kBlockColumns = 32;
// A dot-product instruction sums this many adjacent columns into one 32-bit lane.
inline constexpr int kLaneColumns = 4;

// A product takes at most this many rows of x.
inline constexpr int kMaxProductRows = 144;
// An integer product of so few rows waits on memory, which delivers several streams faster than
// one. It does best with this many panels, which it reads side by side.
inline constexpr int kMaxStreamedRows = 32;
inline constexpr int kStreamedPanels = 8;

// One block of one panel. Each of its parts has a scale for each row, and consecutive columns.
template <DataType Element>
struct WeightBlock {
  static constexpr int kBits = Element == DataType::kInt8 ? 8 : 4;
  static constexpr int kParts = Element == DataType::kNvfp4 ? 2 : 1;
  static constexpr bool kIsFp4 = Element == DataType::kMxfp4 || Element == DataType::kNvfp4;

  // float16, but E8M0 in mxfp4 and E4M3 in nvfp4
  std::conditional_t<kIsFp4, std::uint8_t, std::uint16_t> scales[kParts][kPanelRows];
  // int8: line i holds columns 4i to 4i + 3. Otherwise its low nibbles hold columns 8i to 8i + 3,
  // and its high nibbles the next four.
  std::uint8_t codes[kBits][kPanelRows][kLaneColumns];
};

// The kernels multiply unsigned levels: a weight's integer plus this. In int4 and int8 a code is
// its own level. FP4's integers are twice its values.
[[gnu::always_inline]] constexpr int level_offset(DataType element) {
  switch (element) {
    case DataType::kInt4:
      return 8;
    case DataType::kInt8:
      return 128;
    case DataType::kLut4:
      return 64;
    default:
      return 12;
  }
}

// Calls visit.operator()<Element>() for an element that comes in blocks.
template <class Visitor>
[[gnu::always_inline]] inline auto visit_block_type(DataType element, const Visitor& visit) {
  switch (element) {
    case DataType::kInt4:
      return visit.template operator()<DataType::kInt4>();
    case DataType::kLut4:
      return visit.template operator()<DataType::kLut4>();
    case DataType::kMxfp4:
      return visit.template operator()<DataType::kMxfp4>();
    case DataType::kNvfp4:
      return visit.template operator()<DataType::kNvfp4>();
    default:
      return visit.template operator()<DataType::kInt8>();
  }
}

struct ActivationBlock {
  std::int8_t values[kBlockColumns];  // in [-127, 127]
  float scale;                        // not finite if an input was not
  // For each part of a weight's block: minus the levels' offset times the sum of the part's values.
  std::int32_t corrections[2];
};

// Rounds whole blocks of one row of x, for a product with weights of `element`.
struct Quantization {
  DataType element;
  const float* x;
  int num_blocks;
  ActivationBlock* blocks;
  std::ptrdiff_t block_stride;
};

inline constexpr int kUpcomingBytes = 512;

// y[r, 16p + i] = sum over the blocks b of x[b, r] . row i of panels[p, b]
struct IntegerProduct {
  DataType element;
  const void* panels;          // WeightBlock [num_panels, num_blocks]
  const std::uint8_t* levels;  // [16], for each code of lut4 and FP4
  int num_panels;
  int num_blocks;
  const ActivationBlock* x;  // [num_blocks, num_rows]
  int num_rows;
  float* y;
  std::ptrdiff_t y_stride;
  // A hint: pieces of kUpcomingBytes that the caller reads next, to be fetched along the way.
  const std::uintptr_t* upcoming = nullptr;
  int num_upcoming = 0;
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
  // For float8: each panel's columns come after kPanelRows floats, which scale their whole sum.
  bool is_scaled = false;
  // For bfloat16: a panel is [pair of columns][kPanelRows][2].
  bool is_paired = false;
};

inline constexpr int kMaxLoneRows = 4;

// Rows that each meet a whole panel of their own. Alone, each would wait for its one chain of sums.
// y = scale times what a FloatProduct gives, to the bit.
struct LoneProducts {
  struct Row {
    const void* panel;
    const float* x;
    float* y;  // [16]
    float scale;
  };

  DataType element;  // float32 or float16
  const Row* rows;
  int num_rows;  // kMaxLoneRows at most
  int num_columns;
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

// output = activation(bias + sum over j of taps[j] * inputs[j]), for a multiple of 16 columns
struct Convolution {
  static constexpr int kTaps = 4;

  const float* inputs[kTaps];
  const float* taps[kTaps];
  const float* bias;
  Activation activation;
  int count;
  float* output;
};

// A head's state is stored as tiles of this many columns, or half as many in its last.
inline constexpr int kScanColumns = 32;

// Takes one tile of a head's state through some tokens, as ScanOp describes. A sum runs over the
// keys in order.
struct ScanTile {
  // What a token gives all of a head's columns: u = strength * (v - recall * S^T k).
  struct Rates {
    float decay;
    float strength;
  };

  bool recalls;  // `recall` is then the decay, and otherwise 0
  int key_size;
  int num_columns;
  int num_tokens;
  const float* queries_and_keys;  // [tokens, 2, key_size]
  const Rates* rates;             // [tokens]
  const float* values;
  std::ptrdiff_t value_stride;
  float skip;
  const float* source;  // [key_size, num_columns]
  float* state;         // likewise; it may be the source
  float* output;
  std::ptrdiff_t output_stride;
};

// What measures the processor's ceilings.
struct Probes {
  struct Arithmetic {
    void (*run)(int rounds);  // touches no memory
    int operations_per_round;
  };

  static constexpr std::size_t kStreamBytes = 8192;

  // Reads whole runs of `streams` times kStreamBytes, whose streams advance side by side. Each is
  // prefetched less than its length ahead; a distance of 0 leaves that to the processor.
  void (*read)(const std::byte* data, std::size_t bytes, int streams, std::size_t distance);
  Arithmetic floats;
  Arithmetic integers;
  Arithmetic pairs;  // in the sets that have PairKernels
};

// For paired bfloat16 weights, where the processor multiplies them. Two bfloat16 go in a float's
// place, so the product is that of float32 panels with half the columns.
struct PairKernels {
  // Rounds whole blocks of x, to nearest. `pairs` may be x.
  void (*round)(const float* x, int count, float* pairs);
  // The columns of each call are whole blocks.
  void (*multiply)(const FloatProduct& product);
};

struct EncoderKernels;
struct MixedKernels;

struct KernelSet {
  const char* name;
  const char* rounding;  // sets with the same one give the same bits, but for `pairs` and `mixed`
  void (*quantize)(const Quantization& work);
  void (*multiply_integers)(const IntegerProduct& product);
  void (*multiply_floats)(const FloatProduct& product);
  void (*multiply_lone_rows)(const LoneProducts& products);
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
  void (*convolve)(const Convolution& work);
  void (*scan)(const ScanTile& tile);
  PairKernels pairs;  // null, but in the sets that have the instructions
  const Probes* probes;
  const WordKernels* words;
  const EncoderKernels* encoder;
  const MixedKernels* mixed;  // null where mixed rows are rounded in blocks, like any others
};

extern const KernelSet kPortableKernels;

struct KnownKernelSet {
  const KernelSet* set;
  bool is_supported;  // by this processor
};

// All the sets of this build, fastest first.
std::span<const KnownKernelSet> known_kernel_sets();

// Those that this processor can run.
std::vector<const KernelSet*> supported_kernel_sets();

// The set that TRTSTACK_CPU_KERNELS names, or else the fastest.
const KernelSet& choose_kernel_set();

}  // namespace trtstack::cpu
