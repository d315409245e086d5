#include "backends/self_test/operations.h"
#include "support/arithmetic.h"

namespace trtstack::self_test {
namespace {

constexpr float kScale = 2.5F;

}  // namespace

template <>
void add_cases<ExpertsOp>(Catalog& catalog) {
  constexpr std::int32_t kExperts = 6;
  ExpertsOp op{.first_expert = 1,
               .num_experts = kExperts,
               .top_k = 2,
               .router_logits = {.dtype = DataType::kFloat32, .width = round_up(kExperts, 16)},
               .input = catalog.rows(128),
               .output = catalog.rows(128)};
  for (Weight format : catalog.formats()) {
    if (format.activations == ActivationFormat::kFloat8Blocks) {  // below, a row is one block
      ExpertsOp wider = op;
      wider.input = wider.output = catalog.rows(256);
      wider.experts.assign(kExperts - 1, {shaped(format, 512, 256), shaped(format, 256, 256)});
      catalog.add(wider);
    }
    if (has_fp8_activations(format)) continue;
    format.permutation = format.pre_quant_scale = std::nullopt;
    op.experts.assign(kExperts - 1, {shaped(format, 256, 128), shaped(format, 128, 128)});
    catalog.add(op);
  }
  ExpertsOp ungated = op;
  ungated.gated = false;
  ungated.activation = Activation::kSquaredRelu;
  for (Expert& expert : ungated.experts) expert.gate_up = expert.down;
  catalog.add(ungated);
  ExpertsOp adjusted = op;
  adjusted.clamp = GateClamp{};
  adjusted.gate_up_bias = adjusted.down_bias = adjusted.expert_scales = Constant{};
  catalog.add(adjusted);
  op.sigmoid = {.num_groups = 3, .top_groups = 2};
  op.scale = kScale;
  op.addend = op.output;
  catalog.add(op);
  op.weighs_input = true;
  catalog.add(op);
}

template <>
std::string describe(const ExpertsOp& op, const Case& /*test*/) {
  return message("experts: top ", op.top_k, " of ", op.num_experts, ", ", op.experts.size(),
                 " held, ", format_of(op.experts.front().gate_up), ", then ",
                 format_of(op.experts.front().down), note_of(op.activation),
                 note(!op.gated, "ungated"), note(op.normalize, "normalized"),
                 op.sigmoid ? message(", sigmoid in ", op.sigmoid->top_groups, " of ",
                                      op.sigmoid->num_groups, " groups")
                            : "",
                 note(op.scale != 1, "scaled"), note(op.addend.has_value(), "addend"),
                 note(op.clamp.has_value(), "clamped"), note(op.weighs_input, "weighed input"),
                 note(op.gate_up_bias || op.down_bias, "biases"),
                 note(op.expert_scales.has_value(), "a scale each"),
                 note(op.router_logits.dtype == DataType::kFloat32, "float32 router"));
}

template <>
void fill(ExpertsOp& op, Planner& planner) {
  for (Expert& expert : op.experts) {
    planner.fill(expert.gate_up, expert.gate_up.rows);
    planner.fill(expert.down, expert.down.rows);
  }
  if (op.scale != 1) op.scale = kScale;
  const auto held = static_cast<std::int32_t>(op.experts.size());
  const Expert& first = op.experts.front();
  if (op.clamp) op.clamp = {.limit = 1, .alpha = 1.702F, .up_offset = 1};
  if (op.gate_up_bias) op.gate_up_bias = planner.floats(held * first.gate_up.rows, -1, 1);
  if (op.down_bias) op.down_bias = planner.floats(held * first.down.rows, -1, 1);
  if (op.expert_scales) op.expert_scales = planner.floats(held, 0.5F, 1.5F);
  if (!op.sigmoid) return;
  // Whole numbers make no close calls, which a card's last bit of a sigmoid could tip.
  std::vector<float> bias(op.num_experts);
  for (int id = 0; id < op.num_experts; id += 3) bias[id] = 1;
  op.sigmoid->selection_bias = planner.store(bytes_in(bias));
}

}  // namespace trtstack::self_test
