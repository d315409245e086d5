#include "backends/self_test/case.h"

#include "backends/self_test/operations.h"

namespace trtstack::self_test {

std::string format_of(const Weight& weight) {
  return message(
      name_of(weight.element), " weights",
      note(has_groups(weight), "groups of ", weight.group_size),
      note(weight.zero_points.has_value(), "zero points"),
      note(weight.permutation.has_value(), "act-order"),
      note(weight.pre_quant_scale.has_value(), "smoothed inputs"),
      note(weight.activations == ActivationFormat::kFloat8Rows, "FP8 inputs"),
      note(weight.activations == ActivationFormat::kFloat8Static, "static FP8 inputs"),
      note(weight.activations == ActivationFormat::kFloat8Blocks, "FP8 inputs in blocks"),
      note(weight.activations == ActivationFormat::kFloat4Blocks,
           weight.activation_scale ? "static FP4 inputs" : "FP4 inputs"));
}

std::string note_of(Activation activation) {
  constexpr std::array<const char*, names_of(Activation{}).size()> kNotes{
      "", ", SiLU", ", tanh GELU", ", GELU", ", ReLU", ", squared ReLU", ", sigmoid"};
  static_assert(kNotes.back() != nullptr, "each activation needs its note");
  return kNotes.at(static_cast<std::size_t>(activation));
}

std::string case_name(const Case& test) {
  if (test.is_sampler && test.only<EmbeddingOp>() != nullptr) {
    return "sampler: its tokens as the next step's input";
  }
  if (test.is_sampler) return message("sampler: ", test.vocab_size, " tokens");
  std::string name;
  for (const Operation& operation : test.operations) {
    name += (name.empty() ? "" : "; into a ") +
            std::visit([&](const auto& op) { return describe(op, test); }, operation.op);
  }
  return message(name, note(test.has_adapters, "with adapters"), " (", name_of(test.type), ")");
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

}  // namespace trtstack::self_test
