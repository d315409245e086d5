// A compiled model: fused operations over arena offsets and packed weights.
// docs/internals/engine-format.md describes how it is stored.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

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
};

struct DataTypeInfo {
  DataType type;
  std::string_view name;
  std::size_t bits;
};

inline constexpr DataTypeInfo kDataTypes[] = {
    {DataType::kFloat32, "float32", 32},   {DataType::kFloat16, "float16", 16},
    {DataType::kBFloat16, "bfloat16", 16}, {DataType::kFloat8E4M3, "float8_e4m3", 8},
    {DataType::kInt32, "int32", 32},       {DataType::kInt8, "int8", 8},
    {DataType::kInt4, "int4", 4},          {DataType::kUint8, "uint8", 8},
};

std::string_view name_of(DataType type);
std::size_t bytes_of(DataType type, std::size_t count);

// An array in the engine's data section.
struct Constant {
  DataType dtype = DataType::kUint8;
  std::size_t offset = 0;  // a multiple of kAlignment
  std::size_t size = 0;    // bytes

  auto operator<=>(const Constant&) const = default;
};

inline constexpr std::size_t kAlignment = 256;

// How a linear layer's input is rounded before the product.
enum class ActivationFormat : std::uint8_t {
  kUnquantized,
  kInt8Blocks,  // a scale for each block of a row, found at run time
  kFloat8Rows,  // a scale for each row, found at run time
  kFloat8Static,
  kInt8Static,
};

// A matrix [rows, columns] that maps `columns` inputs to `rows` outputs:
//   y[r] = sum over c of (element[r, c] - zero[r, g]) * scale[r, g] * x'[c],  g = c / group_size
//   x'[c] = x[permutation[c]] * pre_quant_scale[c]
// A scale for each row also carries the differing scales of a fused matrix's slices.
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
};

// A value has a row for each token of the step, or for each token that wants logits.
enum class Rows : std::uint8_t { kTokens, kOutputs };

// A dense row-major activation [rows, width]. It starts at byte `offset * capacity` of the arena,
// where capacity is the most rows that a step may have, so limits can change without a rebuild.
// The logits alone live outside the arena.
struct Value {
  Rows rows = Rows::kTokens;
  DataType dtype = DataType::kFloat32;
  std::int32_t width = 0;
  std::optional<std::size_t> offset;  // unset for the logits

  bool operator==(const Value&) const = default;
};

// No operation's output overlaps one of its inputs.

// output = table[token - first_token] * scale + position_table[position]
// A token outside this rank's part of the table counts as a row of zeros.
struct EmbeddingOp {
  Weight table;
  std::int32_t first_token = 0;
  float scale = 1;
  std::optional<Weight> position_table;
  Value output;
};

enum class NormKind : std::uint8_t { kRms, kLayer };

// sum = input + residual, rounded to its type; output = norm(sum) * scale + bias
struct NormOp {
  NormKind kind = NormKind::kRms;
  float epsilon = 0;
  Constant scale;                // float32 [width]
  std::optional<Constant> bias;  // float32 [width]
  Value input;
  std::optional<Value> residual;
  Value output;
  std::optional<Value> sum;  // only with a residual, and only where something reads it
};

enum class Activation : std::uint8_t { kIdentity, kSilu, kGeluTanh, kGelu, kRelu };

// y = input * weight^T + bias; output = activation(y).
// Gated: the rows alternate gate, up, gate, up, and output[i] = activation(y[2i]) * y[2i + 1].
struct LinearOp {
  Weight weight;
  std::optional<Constant> bias;  // float32 [weight.rows]
  Activation activation = Activation::kIdentity;
  bool gated = false;
  std::optional<float> soft_cap;  // of the logits only: output = cap * tanh(y / cap)
  Value input;
  Value output;
};

// A gated MLP. gate_up's rows alternate as in a gated LinearOp.
struct Expert {
  Weight gate_up;
  Weight down;
};

// A row takes the float32 softmax of its router logits and keeps the top_k largest, ties going to
// the lowest id; `normalize` rescales those to sum to 1. Its output is the float32 sum, in
// ascending order of id, of weight * expert(input) over the kept experts that this rank holds.
struct ExpertsOp {
  std::vector<Expert> experts;  // all of one shape, element type, group size and layout
  std::int32_t first_expert = 0;
  std::int32_t num_experts = 0;  // on all ranks
  std::int32_t top_k = 0;
  bool normalize = true;
  Activation activation = Activation::kSilu;
  Value router_logits;  // columns past num_experts are padding
  Value input;
  Value output;
};

// output = the float32 sum of every rank's input, in rank order
struct AllReduceOp {
  Value input;
  Value output;
};

// Dimension i of a head pairs with i + n, n being the number of frequencies. The angle is the
// float32 product of position and frequency; cosine and sine are multiplied by `magnitude`.
struct Rope {
  Constant inverse_frequencies;  // float32 [n], 2n <= head size
  float magnitude = 1;
  std::optional<Constant> long_inverse_frequencies;  // in their place, for SequenceSlice::is_long

  std::int32_t num_pairs() const {
    return static_cast<std::int32_t>(inverse_frequencies.size / sizeof(float));
  }
  auto operator<=>(const Rope&) const = default;
};

// An RMS norm over each head of Q and of K.
struct QkNorm {
  Constant q_scale;  // float32 [head size]
  Constant k_scale;
  float epsilon = 0;
};

// Normalizes and then rotates Q and K, writes K and V to the cache, and attends causally to what
// the cache holds.
struct AttentionOp {
  std::int32_t num_heads = 0;
  float scale = 0;                // of the scores
  std::optional<float> soft_cap;  // a scaled score s becomes cap * tanh(s / cap)
  std::optional<QkNorm> qk_norm;
  std::optional<Rope> rope;
  std::int32_t kv_group = 0;
  std::int32_t kv_layer = 0;  // within the group
  float k_scale = 1;          // an FP8 cache holds K / k_scale and V / v_scale
  float v_scale = 1;
  Value qkv;     // [tokens, (heads + 2 * KV heads) * head size]: all of Q, then K, then V
  Value output;  // [tokens, heads * head size]
};

// output[i] = input[Batch::output_rows[i]]
struct SelectRowsOp {
  Value input;
  Value output;
};

struct Operation {
  std::string name;
  std::variant<EmbeddingOp, NormOp, LinearOp, AttentionOp, SelectRowsOp, ExpertsOp, AllReduceOp> op;
};

struct Operands {
  std::vector<Value> inputs;
  std::vector<Value> outputs;
};

Operands operands_of(const Operation& operation);

// Layers that share a pool and block tables. The back end lays out the inside of a pool.
struct KvGroup {
  std::int32_t num_layers = 0;
  std::int32_t num_kv_heads = 0;
  std::int32_t head_size = 0;
  DataType dtype = DataType::kFloat16;
  std::optional<std::int32_t> window;

  // Of one token's key, or value. In int8, each has a 16-bit scale of its own.
  std::size_t bytes_per_head() const;
  std::size_t bytes_per_token() const;
};

// What a tensorrt plan has in place of operations. Its limits cannot be raised without a rebuild.
struct TensorRtEngine {
  Constant serialized;
  // It runs only where these three are the same.
  std::string flavour;  // "tensorrt" or "tensorrt_rtx"
  std::string version;
  std::int32_t sm = 0;
  std::string rebuild_command;

  DataType dtype = DataType::kFloat16;
  std::int32_t num_heads = 0;
  std::int32_t max_batch_size = 0;
  std::int32_t max_num_tokens = 0;
  std::int32_t max_seq_len = 0;
  std::int32_t max_kv_blocks = 0;  // not counting the null block
};

struct Plan {
  std::string target;
  std::int32_t vocab_size = 0;
  std::int32_t rank = 0;
  std::int32_t world_size = 1;
  // This rank's logits are float32 [outputs, logits_width]: those of num_logits tokens from
  // first_logit on, then padding. The ranks' ranges, in order, make up the vocabulary.
  std::int32_t first_logit = 0;
  std::int32_t num_logits = 0;
  std::int32_t logits_width = 0;
  std::size_t arena_bytes_per_row = 0;
  // LongRoPE: every token of a longer sequence turns by Rope::long_inverse_frequencies.
  std::optional<std::int32_t> max_short_length;
  std::vector<KvGroup> kv_groups;
  std::vector<Operation> operations;
  std::optional<TensorRtEngine> tensorrt;  // for that target, and no other
};

}  // namespace trtstack
