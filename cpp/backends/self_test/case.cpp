#include "backends/self_test/case.h"

#include "support/message.h"

namespace trtstack::self_test {
namespace {

std::string note(bool applies, const auto&... text) {
  return applies ? message(", ", text...) : "";
}

std::string format_of(const Weight& weight) {
  return message(name_of(weight.element), " weights",
                 note(weight.element == DataType::kInt4, "groups of ", weight.group_size),
                 note(weight.zero_points.has_value(), "zero points"),
                 note(weight.permutation.has_value(), "act-order"),
                 note(weight.pre_quant_scale.has_value(), "smoothed inputs"),
                 note(weight.activations == ActivationFormat::kFloat8Rows, "FP8 inputs"),
                 note(weight.activations == ActivationFormat::kFloat8Static, "static FP8 inputs"));
}

std::string note_of(Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return ", SiLU";
    case Activation::kGeluTanh:
      return ", tanh GELU";
    case Activation::kGelu:
      return ", GELU";
    case Activation::kRelu:
      return ", ReLU";
    case Activation::kIdentity:
      break;
  }
  return "";
}

struct Namer {
  const Case& test;

  std::string operator()(const EmbeddingOp& op) const {
    return message("embedding: width ", op.output.width, ", ", format_of(op.table),
                   note(op.position_table.has_value(), "positions"));
  }
  std::string operator()(const NormOp& op) const {
    return message("norm: ", op.kind == NormKind::kRms ? "RMS" : "layer", ", width ",
                   op.input.width, note(op.bias.has_value(), "bias"),
                   note(op.residual.has_value(), "residual"), note(op.sum.has_value(), "sum"));
  }
  std::string operator()(const LinearOp& op) const {
    return message("matrix product: ", op.weight.rows, " x ", op.weight.columns, ", ",
                   format_of(op.weight), note(op.bias.has_value(), "bias"), note(op.gated, "gated"),
                   note_of(op.activation),
                   note(op.output.dtype == DataType::kFloat32, "float32 output"),
                   note(op.soft_cap.has_value(), "soft cap"));
  }
  std::string operator()(const AttentionOp& op) const {
    const KvGroup& group = *test.kv_group;
    return message("attention: ", op.num_heads, "/", group.num_kv_heads, " heads of ",
                   group.head_size, ", ", name_of(group.dtype), " cache",
                   op.rope ? message(", RoPE over ", 2 * op.rope->num_pairs()) : "",
                   note(group.window.has_value(), "window"),
                   note(op.qk_norm.has_value(), "QK norm"),
                   note(op.soft_cap.has_value(), "soft cap"));
  }
  std::string operator()(const SelectRowsOp& op) const {
    return message("row selection: width ", op.input.width);
  }
  std::string operator()(const ExpertsOp& op) const {
    return message("experts: top ", op.top_k, " of ", op.num_experts, ", ", op.experts.size(),
                   " held, ", format_of(op.experts.front().gate_up), ", then ",
                   format_of(op.experts.front().down), note_of(op.activation),
                   note(op.normalize, "normalized"),
                   note(op.router_logits.dtype == DataType::kFloat32, "float32 router"));
  }
  std::string operator()(const AllReduceOp& op) const {
    return message("all-reduce: ", test.ranks, " ranks, width ", op.input.width);
  }
};

}  // namespace

std::string case_name(const Case& test) {
  if (test.is_sampler && test.only<EmbeddingOp>() != nullptr) {
    return "sampler: its tokens as the next step's input";
  }
  if (test.is_sampler) return message("sampler: ", test.vocab_size, " tokens");
  std::string name;
  for (const Operation& operation : test.operations) {
    name += (name.empty() ? "" : "; into a ") + std::visit(Namer{test}, operation.op);
  }
  return message(name, " (", name_of(test.type), ")");
}

Case sampler_case(DataType type, std::int32_t vocab_size) {
  const Value rows{.dtype = type, .width = 8};
  return {.type = type,
          .operations = {{.op = SelectRowsOp{rows, rows}}},
          .is_sampler = true,
          .vocab_size = vocab_size};
}

Case forwarding_case() {
  const EmbeddingOp op{.table = {.columns = 64, .element = DataType::kFloat16, .group_size = 64},
                       .output = {.dtype = DataType::kFloat16, .width = 64}};
  return {.operations = {{.op = op}}, .is_sampler = true};
}

Case all_reduce_case(DataType type, std::int32_t width, std::int32_t ranks) {
  const Value rows{.dtype = type, .width = width};
  return {.type = type, .operations = {{.op = AllReduceOp{rows, rows}}}, .ranks = ranks};
}

}  // namespace trtstack::self_test
