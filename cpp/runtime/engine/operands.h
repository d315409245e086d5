// What operations work on: constants, weights, activations and KV caches.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/engine/fields.h"

namespace trtstack {

// kUint8 is packed bytes, whose meaning a layout gives.
enum class DataType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4M3,
  kInt32,
  kInt8,
  kInt4,
  kUint8,
  // Elements of weights alone: 4-bit codes that stand for 16 levels.
  kLut4,   // the levels of the weight's `table`
  kMxfp4,  // E2M1, with a power of two for each 32 columns
  kNvfp4,  // E2M1, with an E4M3 scale for each 16 columns, and `row_scales`
  kInt16,  // of a KV cache alone
};
constexpr auto names_of(DataType /*tag*/) {
  return std::array{"float32", "float16", "bfloat16", "float8_e4m3", "int32", "int8",
                    "int4",    "uint8",   "lut4",     "mxfp4",       "nvfp4", "int16"};
}

// An enum's names_of() has its stored spellings, in its own order.
template <class Enum>
  requires std::is_enum_v<Enum>
std::string_view name_of(Enum value) {
  return names_of(value).at(static_cast<std::size_t>(value));
}

std::size_t bytes_of(DataType type, std::size_t count);

constexpr bool is_plain_float(DataType type) {
  return type == DataType::kFloat32 || type == DataType::kFloat16 || type == DataType::kBFloat16;
}

// An array in the engine's data section.
struct Constant {
  DataType dtype = DataType::kUint8;
  std::size_t offset = 0;  // a multiple of kAlignment
  std::size_t size = 0;    // bytes

  auto operator<=>(const Constant&) const = default;

  static void fields(auto& constant, auto&& field) {
    field("dtype", constant.dtype);
    field("offset", constant.offset);
    field("size", constant.size);
  }
};

inline constexpr std::size_t kAlignment = 256;

// How a linear layer's input is rounded before the product.
enum class ActivationFormat : std::uint8_t {
  kUnquantized,
  kInt8Blocks,  // a scale for each block of a row, found at run time
  kFloat8Rows,  // a scale for each row, found at run time
  kFloat8Static,
  kInt8Static,
  kFloat8Blocks,  // a scale for each row and group of the weight's columns, found at run time
  kFloat4Blocks,  // the weight's own FP4 format; any `activation_scale` is NVFP4's global one
  // As kInt8Blocks, after a Hadamard transform of the columns that the weight's undo. It spreads
  // the outliers, so that a processor may take one scale for a whole row.
  kInt8Mixed,
};
constexpr auto names_of(ActivationFormat /*tag*/) {
  return std::array{"unquantized", "int8_blocks",   "float8_rows",   "float8_static",
                    "int8_static", "float8_blocks", "float4_blocks", "int8_mixed"};
}

// A matrix [rows, columns] that maps `columns` inputs to `rows` outputs:
//   y[r] = sum over c of (element[r, c] - zero[r, g]) * scale[r, g] * x'[c],  g = c / group_size
//   x'[c] = x[permutation[c]] * pre_quant_scale[c]
// A scale for each row also carries the differing scales of a fused matrix's slices. Block FP8 is
// kFloat8E4M3 in groups: each row has the scales of its blocks.
struct Weight {
  std::string name;
  std::int32_t rows = 0;
  std::int32_t columns = 0;
  DataType element = DataType::kFloat32;
  std::int32_t group_size = 0;  // `columns` where there is one scale a row, or none
  std::string layout;           // versioned id of the packing, which its back end owns
  Constant data;
  std::optional<Constant> scales;  // a layout may keep scales and zero points inside `data`
  std::optional<Constant> zero_points;
  std::optional<Constant> permutation;      // int32 [columns]: act-order
  std::optional<Constant> pre_quant_scale;  // float32 [columns]
  ActivationFormat activations = ActivationFormat::kUnquantized;
  std::optional<float> activation_scale;  // for the static formats
  std::vector<std::int8_t> table;         // of kLut4: 16 ascending levels from -64 to 63
  std::optional<Constant> row_scales;     // float32 [rows], which multiply y

  static void fields(auto& weight, auto&& field) {
    field("rows", weight.rows);
    field("columns", weight.columns);
    field("element", weight.element);
    field("group_size", weight.group_size);
    field("layout", weight.layout);
    field("data", weight.data);
    field("scales", weight.scales);
    field("zero_points", weight.zero_points);
    field("permutation", weight.permutation);
    field("pre_quant_scale", weight.pre_quant_scale);
    field("activations", weight.activations);
    field("activation_scale", weight.activation_scale);
    field("table", weight.table, kDefaulted);
    field("row_scales", weight.row_scales);
  }
  void check() const;
};

// A value has a row for each token of the step, or for each token that wants logits.
enum class Rows : std::uint8_t { kTokens, kOutputs };
constexpr auto names_of(Rows /*tag*/) { return std::array{"tokens", "outputs"}; }

// A dense row-major activation [rows, width]. It starts at byte `offset * capacity` of the arena,
// where capacity is the most rows that a step may have, so limits can change without a rebuild.
// The logits alone live outside the arena.
struct Value {
  Rows rows = Rows::kTokens;
  DataType dtype = DataType::kFloat32;
  std::int32_t width = 0;
  std::optional<std::size_t> offset;  // unset for the logits

  bool operator==(const Value&) const = default;

  static void fields(auto& value, auto&& field) {
    field("rows", value.rows);
    field("dtype", value.dtype);
    field("width", value.width);
    field("offset", value.offset);
  }
};

enum class Activation : std::uint8_t {
  kIdentity,
  kSilu,
  kGeluTanh,
  kGelu,
  kRelu,
  kSquaredRelu,
  kSigmoid,
};
constexpr auto names_of(Activation /*tag*/) {
  return std::array{"identity", "silu", "gelu_tanh", "gelu", "relu", "relu2", "sigmoid"};
}

// What a token leaves in a block of the pool.
enum class CacheKind : std::uint8_t {
  kPagedKv,  // a key and a value for each KV head
  kLatent,   // one row of `head_size`, which all heads share
};
constexpr auto names_of(CacheKind /*tag*/) { return std::array{"paged_kv", "latent"}; }

// Layers that share a pool and block tables. The back end lays out the inside of a pool.
struct KvGroup {
  std::int32_t num_layers = 0;
  std::int32_t num_kv_heads = 0;
  std::int32_t head_size = 0;
  DataType dtype = DataType::kFloat16;
  std::optional<std::int32_t> window;
  CacheKind kind = CacheKind::kPagedKv;
  std::optional<std::size_t> stored_bytes_per_token;  // the builder's count, from version 2 on
  // A token then sees back only to the last multiple of `window`. Blocks are held as if it slid.
  bool chunked = false;
  std::int32_t period = 1;  // latent: only the last of so many tokens leaves a row
  // If positive, an image's tokens also see its later ones, and an image has at most so many.
  std::int32_t lookahead = 0;

  // Of one token's key, or value. In int8, each has a 16-bit scale of its own.
  std::size_t bytes_per_head() const;
  std::size_t bytes_per_token() const;
  // A latent block has a place for a row in every run of so many tokens. It divides every block.
  std::int32_t tokens_per_row() const;

  static void fields(auto& group, auto&& field) {
    field("num_layers", group.num_layers);
    field("num_kv_heads", group.num_kv_heads);
    field("head_size", group.head_size);
    field("dtype", group.dtype);
    field("window", group.window);
    field("chunked", group.chunked, kDefaulted);
    field("kind", group.kind, kDefaulted);
    field("period", group.period, kDefaulted);
    field("lookahead", group.lookahead, kDefaulted);
    field("bytes_per_token", group.stored_bytes_per_token);
  }
  void check() const;
};

}  // namespace trtstack
