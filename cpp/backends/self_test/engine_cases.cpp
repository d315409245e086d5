// The cases that stand for an engine.
#include <set>

#include "backends/self_test/adapters.h"
#include "backends/self_test/case.h"

namespace trtstack::self_test {
namespace {

// Sizes that choose no kernel are cut to this, which every group size divides.
constexpr std::int32_t kCutSize = 128;

void cut_columns(Weight& weight, std::int32_t columns) {
  if (!has_groups(weight)) weight.group_size = columns;
  weight.columns = columns;
}

void cut_experts(ExpertsOp& op) {
  op.input.width = op.output.width = 2 * kCutSize;
  if (op.addend) op.addend->width = op.output.width;
  for (Expert& expert : op.experts) {
    // With a single block, it would be another format.
    const std::int32_t width = is_block_fp8(expert.down) ? 2 * kCutSize : kCutSize;
    expert.gate_up.rows = (op.gated ? 2 : 1) * width;
    expert.down.rows = 2 * kCutSize;
    cut_columns(expert.gate_up, 2 * kCutSize);
    cut_columns(expert.down, width);
  }
}

void cut_groups(GroupedLinearOp& op) {
  const std::int32_t groups = std::min(op.num_groups, 2);
  for (std::int32_t* size : {&op.weight.rows, &op.input.width, &op.output.width}) {
    *size = *size / op.num_groups * groups;
  }
  op.num_groups = groups;
}

Case case_of(const Operation& operation, const Plan& plan, DataType type) {
  Case test{.type = type, .operations = {operation}};
  auto& op = test.operations.front().op;
  if (auto* experts = std::get_if<ExpertsOp>(&op)) cut_experts(*experts);
  if (const auto* attention = std::get_if<AttentionOp>(&op)) {
    test.kv_group = plan.kv_groups.at(attention->kv_group);
  }
  if (!plan.kv_groups.empty() && plan.kv_groups.front().kind == CacheKind::kLatent) {
    test.latent_groups = plan.kv_groups;
  }
  if (auto* grouped = std::get_if<GroupedLinearOp>(&op)) cut_groups(*grouped);
  if (std::holds_alternative<AllReduceOp>(op)) test.ranks = plan.world_size;
  return test;
}

// Before an FP8 cache, a QK norm's rounding changes so many codes that no tight bound would hold.
// So it gets a case of its own, with a 16-bit cache.
std::optional<Case> take_out_qk_norm(Case& test) {
  auto* attention = std::get_if<AttentionOp>(&test.operations.front().op);
  if (attention == nullptr || !attention->qk_norm || test.kv_group->dtype == test.type) {
    return std::nullopt;
  }
  Case with_norm = test;
  with_norm.kv_group->dtype = test.type;
  attention->qk_norm.reset();
  return with_norm;
}

// Where `first` writes FP8 for `second`, the case of the two together.
std::optional<Case> case_of_pair(Operation first, Operation second, DataType type) {
  auto* reader = std::get_if<LinearOp>(&second.op);
  if (reader == nullptr || !has_fp8_activations(reader->weight) ||
      reader->input != operands_of(first).outputs.front()) {
    return std::nullopt;
  }
  if (auto* product = std::get_if<LinearOp>(&first.op)) {
    product->input.width = kCutSize;
    cut_columns(product->weight, kCutSize);
  } else if (!std::holds_alternative<NormOp>(first.op)) {
    return std::nullopt;
  }
  // Its own case has its activation, which here would magnify the rounding of its input.
  reader->gated = false;
  reader->activation = Activation::kIdentity;
  reader->output.width = reader->weight.rows;
  return Case{.type = type, .operations = {first, second}};
}

// Whether its weights have a format that no plugin takes.
bool needs_cuda_target(const Case& test) {
  const auto* product = test.only<LinearOp>();
  const auto* experts = test.only<ExpertsOp>();
  if (product == nullptr && experts == nullptr) return false;
  const Weight& weight = product != nullptr ? product->weight : experts->experts.front().gate_up;
  return weight.element != DataType::kInt4 && (has_groups(weight) || rounds_to_fp8(weight));
}

template <class... Ops>
bool is_any_of(const Case& test) {
  return ((test.only<Ops>() != nullptr) || ...);
}

// A TensorRT engine does not list its operations, and its plugins hold these same kernels.
std::vector<Case> tensorrt_cases(const Plan& plan) {
  std::vector<Case> cases = catalog(plan.world_size);
  std::erase_if(cases, [&](const Case& test) {
    const auto* product = std::get_if<LinearOp>(&test.operations.back().op);
    const bool is_tensorrts_own =
        product != nullptr
            ? product->weight.element == test.type || has_fp8_activations(product->weight) ||
                  test.operations.size() > 1
            : test.only<ElementwiseOp>() != nullptr || test.only<ColumnsOp>() != nullptr;
    const auto* experts = test.only<ExpertsOp>();
    const bool is_refused = test.has_adapters || (experts != nullptr && !experts->gated) ||
                            (test.kv_group && test.kv_group->lookahead > 0) ||
                            is_any_of<ImageInputOp, MergeRowsOp, ClipOp, SpreadLogitsOp>(test) ||
                            is_any_of<GroupedLinearOp, LatentAttentionOp, IndexerOp, MergeStreamsOp,
                                      UpdateStreamsOp, PickExpertsOp, ClampedGateOp, ConvolutionOp,
                                      ScanOp, GateOp, EncoderAttentionOp, PoolOp>(test);
    return !test.is_sampler && (test.type != plan.tensorrt->dtype || is_tensorrts_own ||
                                is_refused || needs_cuda_target(test));
  });
  return cases;
}

// One for the kernel, and one for what experts do only in a step with adapters.
std::vector<Case> adapter_cases(const Plan& plan, DataType type) {
  std::vector<Case> cases;
  Catalog catalog{type, 1, cases};
  add_adapter_cases(catalog);
  const bool has_experts = std::ranges::any_of(plan.operations, [](const Operation& operation) {
    return std::holds_alternative<ExpertsOp>(operation.op);
  });
  return has_experts ? std::vector{cases.front(), cases.back()} : std::vector{cases.front()};
}

}  // namespace

std::vector<Case> cases_of(std::span<const Plan> plans) {
  const Plan& first = plans.front();
  if (first.tensorrt) return tensorrt_cases(first);
  const DataType type = operands_of(first.operations.front()).outputs.front().dtype;
  std::vector<Case> cases;
  std::set<std::string> names;
  const auto add = [&](std::optional<Case> test) {
    if (test && names.insert(case_name(*test)).second) cases.push_back(std::move(*test));
  };
  const bool samples = !first.outputs.pooled;
  if (samples) add(sampler_case(type, first.vocab_size));  // first, since other cases sample too
  std::vector<Plan> programs(plans.begin(), plans.end());
  if (first.vision != nullptr) programs.push_back(*first.vision);
  for (const Plan& plan : programs) {
    const std::vector<Operation>& operations = plan.operations;
    for (std::size_t i = 0; i < operations.size(); ++i) {
      Case test = case_of(operations[i], plan, type);
      if (const auto with_norm = take_out_qk_norm(test)) add(with_kv_writer(*with_norm));
      add(with_kv_writer(std::move(test)));
      if (i > 0) add(case_of_pair(operations[i - 1], operations[i], type));
    }
  }
  if (!samples) return cases;
  for (Case& test : adapter_cases(first, type)) add(std::move(test));
  add(forwarding_case());
  return cases;
}

}  // namespace trtstack::self_test
