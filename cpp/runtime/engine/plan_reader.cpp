#include "runtime/engine/plan_reader.h"

#include "runtime/engine/json_fields.h"
#include "runtime/engine/plan_check.h"

namespace trtstack {
namespace {

template <class Enum>
struct Spelling {
  Enum type;
  std::string_view name;
};

constexpr Spelling<Rows> kRows[] = {{Rows::kTokens, "tokens"}, {Rows::kOutputs, "outputs"}};
constexpr Spelling<NormKind> kNormKinds[] = {{NormKind::kRms, "rms"}, {NormKind::kLayer, "layer"}};
constexpr Spelling<Activation> kActivations[] = {
    {Activation::kIdentity, "identity"},  {Activation::kSilu, "silu"},
    {Activation::kGeluTanh, "gelu_tanh"}, {Activation::kGelu, "gelu"},
    {Activation::kRelu, "relu"},
};
constexpr Spelling<ActivationFormat> kActivationFormats[] = {
    {ActivationFormat::kUnquantized, "unquantized"},
    {ActivationFormat::kInt8Blocks, "int8_blocks"},
    {ActivationFormat::kFloat8Rows, "float8_rows"},
    {ActivationFormat::kFloat8Static, "float8_static"},
    {ActivationFormat::kInt8Static, "int8_static"},
};

template <class Spellings>
auto get_enum(const Json& object, const std::string& key, const Spellings& spellings) {
  const auto name = get<std::string>(object, key);
  for (const auto& spelling : spellings) {
    if (spelling.name == name) return spelling.type;
  }
  throw std::runtime_error(message("'", key, "' has the unknown value '", name, "'"));
}

KvGroup read_kv_group(const Json& json) {
  return {.num_layers = get<std::int32_t>(json, "num_layers"),
          .num_kv_heads = get<std::int32_t>(json, "num_kv_heads"),
          .head_size = get<std::int32_t>(json, "head_size"),
          .dtype = get_enum(json, "dtype", kDataTypes),
          .window = get_optional<std::int32_t>(json, "window")};
}

Constant read_constant(const Json& owner, const std::string& key, std::size_t data_size) {
  const Json& json = field(owner, key);
  const Constant constant{.dtype = get_enum(json, "dtype", kDataTypes),
                          .offset = get<std::size_t>(json, "offset"),
                          .size = get<std::size_t>(json, "size")};
  if (constant.offset % kAlignment != 0) {
    throw std::runtime_error(message("'", key, "' is not aligned to ", kAlignment, " bytes"));
  }
  if (constant.offset > data_size || constant.size > data_size - constant.offset) {
    throw std::runtime_error(message("'", key, "' lies outside the data section"));
  }
  return constant;
}

TensorRtEngine read_tensorrt_engine(const Json& json, std::size_t data_size) {
  return {.serialized = read_constant(json, "serialized", data_size),
          .flavour = get<std::string>(json, "flavour"),
          .version = get<std::string>(json, "version"),
          .sm = get<std::int32_t>(json, "sm"),
          .rebuild_command = get<std::string>(json, "rebuild_command"),
          .dtype = get_enum(json, "dtype", kDataTypes),
          .num_heads = get<std::int32_t>(json, "num_heads"),
          .max_batch_size = get<std::int32_t>(json, "max_batch_size"),
          .max_num_tokens = get<std::int32_t>(json, "max_num_tokens"),
          .max_seq_len = get<std::int32_t>(json, "max_seq_len"),
          .max_kv_blocks = get<std::int32_t>(json, "max_kv_blocks")};
}

// Resolves the names and constants that operations hold.
class OperationReader {
 public:
  OperationReader(const Json& plan, std::size_t data_size)
      : values_(field(plan, "values")), weights_(field(plan, "weights")), data_size_(data_size) {}

  decltype(Operation::op) read(const Json& op) const {
    const auto kind = get<std::string>(op, "op");
    if (kind == "embedding") return embedding(op);
    if (kind == "norm") return norm(op);
    if (kind == "linear") return linear(op);
    if (kind == "attention") return attention(op);
    if (kind == "select_rows") return SelectRowsOp{value(op, "input"), value(op, "output")};
    if (kind == "experts") return experts(op);
    if (kind == "all_reduce") return AllReduceOp{value(op, "input"), value(op, "output")};
    throw std::runtime_error(message("'", kind, "' is not an operation of this release"));
  }

 private:
  template <class T>
  using Getter = T (OperationReader::*)(const Json&, const std::string&) const;

  template <class T>
  std::optional<T> optional(Getter<T> getter, const Json& owner, const std::string& key) const {
    if (find_field(owner, key) == nullptr) return std::nullopt;
    return (this->*getter)(owner, key);
  }

  Constant constant(const Json& owner, const std::string& key) const {
    return read_constant(owner, key, data_size_);
  }

  Value value(const Json& owner, const std::string& key) const {
    const Json& json = field(values_, get<std::string>(owner, key));
    return {.rows = get_enum(json, "rows", kRows),
            .dtype = get_enum(json, "dtype", kDataTypes),
            .width = get<std::int32_t>(json, "width"),
            .offset = get_optional<std::size_t>(json, "offset")};
  }

  Weight weight(const Json& owner, const std::string& key) const {
    const auto name = get<std::string>(owner, key);
    const Json& json = field(weights_, name);
    return {.name = name,
            .rows = get<std::int32_t>(json, "rows"),
            .columns = get<std::int32_t>(json, "columns"),
            .element = get_enum(json, "element", kDataTypes),
            .group_size = get<std::int32_t>(json, "group_size"),
            .layout = get<std::string>(json, "layout"),
            .data = constant(json, "data"),
            .scales = optional(&OperationReader::constant, json, "scales"),
            .zero_points = optional(&OperationReader::constant, json, "zero_points"),
            .permutation = optional(&OperationReader::constant, json, "permutation"),
            .pre_quant_scale = optional(&OperationReader::constant, json, "pre_quant_scale"),
            .activations = get_enum(json, "activations", kActivationFormats),
            .activation_scale = get_optional<float>(json, "activation_scale")};
  }

  Rope rope(const Json& owner, const std::string& key) const {
    const Json& json = field(owner, key);
    return {constant(json, "inverse_frequencies"), get<float>(json, "magnitude"),
            optional(&OperationReader::constant, json, "long_inverse_frequencies")};
  }

  QkNorm qk_norm(const Json& owner, const std::string& key) const {
    const Json& json = field(owner, key);
    return {constant(json, "q_scale"), constant(json, "k_scale"), get<float>(json, "epsilon")};
  }

  EmbeddingOp embedding(const Json& op) const {
    return {.table = weight(op, "table"),
            .first_token = get_optional<std::int32_t>(op, "first_token").value_or(0),
            .scale = get_optional<float>(op, "scale").value_or(1),
            .position_table = optional(&OperationReader::weight, op, "position_table"),
            .output = value(op, "output")};
  }

  NormOp norm(const Json& op) const {
    return {.kind = get_enum(op, "kind", kNormKinds),
            .epsilon = get<float>(op, "epsilon"),
            .scale = constant(op, "scale"),
            .bias = optional(&OperationReader::constant, op, "bias"),
            .input = value(op, "input"),
            .residual = optional(&OperationReader::value, op, "residual"),
            .output = value(op, "output"),
            .sum = optional(&OperationReader::value, op, "sum")};
  }

  LinearOp linear(const Json& op) const {
    return {.weight = weight(op, "weight"),
            .bias = optional(&OperationReader::constant, op, "bias"),
            .activation = get_enum(op, "activation", kActivations),
            .gated = get<bool>(op, "gated"),
            .soft_cap = get_optional<float>(op, "soft_cap"),
            .input = value(op, "input"),
            .output = value(op, "output")};
  }

  AttentionOp attention(const Json& op) const {
    return {.num_heads = get<std::int32_t>(op, "num_heads"),
            .scale = get<float>(op, "scale"),
            .soft_cap = get_optional<float>(op, "soft_cap"),
            .qk_norm = optional(&OperationReader::qk_norm, op, "qk_norm"),
            .rope = optional(&OperationReader::rope, op, "rope"),
            .kv_group = get<std::int32_t>(op, "kv_group"),
            .kv_layer = get<std::int32_t>(op, "kv_layer"),
            .k_scale = get_optional<float>(op, "k_scale").value_or(1),
            .v_scale = get_optional<float>(op, "v_scale").value_or(1),
            .qkv = value(op, "qkv"),
            .output = value(op, "output")};
  }

  ExpertsOp experts(const Json& op) const {
    ExpertsOp mixture{.first_expert = get_optional<std::int32_t>(op, "first_expert").value_or(0),
                      .num_experts = get<std::int32_t>(op, "num_experts"),
                      .top_k = get<std::int32_t>(op, "top_k"),
                      .normalize = get<bool>(op, "normalize"),
                      .activation = get_enum(op, "activation", kActivations),
                      .router_logits = value(op, "router_logits"),
                      .input = value(op, "input"),
                      .output = value(op, "output")};
    for (const Json& expert : list_field(op, "experts")) {
      mixture.experts.push_back({weight(expert, "gate_up"), weight(expert, "down")});
    }
    return mixture;
  }

  const Json& values_;
  const Json& weights_;
  std::size_t data_size_;
};

}  // namespace

Plan read_plan(std::span<const std::byte> text, std::size_t data_size) {
  const Json json = parse_json(text);
  Plan plan{.target = get<std::string>(json, "target"),
            .vocab_size = get<std::int32_t>(json, "vocab_size"),
            .rank = get_optional<std::int32_t>(json, "rank").value_or(0),
            .world_size = get_optional<std::int32_t>(json, "world_size").value_or(1),
            .first_logit = get_optional<std::int32_t>(json, "first_logit").value_or(0),
            .arena_bytes_per_row = get<std::size_t>(json, "arena_bytes_per_row"),
            .max_short_length = get_optional<std::int32_t>(json, "max_short_length")};
  plan.num_logits = get_optional<std::int32_t>(json, "num_logits").value_or(plan.vocab_size);
  for (const Json& group : list_field(json, "kv_groups")) {
    plan.kv_groups.push_back(read_kv_group(group));
  }
  check_plan_sizes(plan);
  if (plan.target == "tensorrt") {
    plan.tensorrt = read_tensorrt_engine(field(json, "tensorrt"), data_size);
    plan.logits_width = get<std::int32_t>(json, "logits_width");
    check_tensorrt_plan(plan, *plan.tensorrt);
    return plan;
  }

  const OperationReader reader(json, data_size);
  for (const Json& op : list_field(json, "operations")) {
    const auto name = get<std::string>(op, "name");
    try {
      plan.operations.push_back({name, reader.read(op)});
      check_operation(plan, plan.operations.back());
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(message("operation '", name, "': ", error.what()));
    }
  }
  plan.logits_width = checked_logits(plan).width;
  return plan;
}

}  // namespace trtstack
