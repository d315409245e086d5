#include "backends/self_test/random_plan.h"

#include <numeric>
#include <utility>

#include "backends/self_test/operations.h"
#include "backends/self_test/random_matrix.h"
#include "support/arithmetic.h"

namespace trtstack::self_test {
namespace {

constexpr float kStaticInputScale = 0x1p-4F;

std::vector<std::int32_t> shuffled(int count, Random& random) {
  std::vector<std::int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int i = 1; i < count; ++i) std::swap(order[i], order[random.below(i + 1)]);
  return order;
}

// A case's second operation reads the first output of its first.
void place_values(Operation& operation, bool on_gpu, RandomPlan& made) {
  bool awaits_input = !made.outputs.empty();
  for_each_field<Value>(operation, [&](Value& value, FieldUse use) {
    if (use != kWritten && std::exchange(awaits_input, false)) {
      value = made.outputs.front();
      made.outputs.erase(made.outputs.begin());
      return;
    }
    if (!on_gpu && value.dtype != DataType::kInt32) value.dtype = DataType::kFloat32;
    value.offset = made.plan.arena_bytes_per_row;
    made.plan.arena_bytes_per_row += bytes_of(value.dtype, value.width);
    (use == kWritten ? made.outputs : made.inputs).push_back(value);
  });
}

}  // namespace

void Planner::fill(Weight& weight, std::int32_t distinct) {
  const RandomMatrix matrix(weight, distinct, test.type, random);
  const PackedArrays arrays = on_gpu ? matrix.for_gpu() : matrix.for_cpu();
  const auto store_all = [&](const Bytes& pattern) -> std::optional<Constant> {
    if (pattern.empty()) return std::nullopt;
    return on_gpu ? store(repeated(pattern, pattern.size() * weight.rows / distinct))
                  : store(pattern);
  };
  weight.layout = arrays.layout;
  weight.data = *store_all(arrays.data);
  weight.scales = store_all(arrays.scales);
  weight.zero_points = store_all(arrays.zero_points);
  weight.row_scales = store_all(arrays.row_scales);
  weight.table = arrays.table;
  if (weight.permutation) weight.permutation = store(bytes_in(shuffled(weight.columns, random)));
  if (weight.pre_quant_scale) {  // powers of two, which leave FP8 inputs exact
    std::vector<float> factors(weight.columns);
    for (float& factor : factors) factor = random.below(2) == 0 ? 0.5F : 1;
    weight.pre_quant_scale = store(bytes_in(factors));
  }
  if (weight.activations == ActivationFormat::kFloat8Static || weight.activation_scale) {
    weight.activation_scale = kStaticInputScale;
  }
  if (on_gpu) return;
  weight.rows = distinct;
  weight.element = DataType::kFloat32;
  weight.group_size = weight.columns;
  weight.activations = ActivationFormat::kUnquantized;
}

Constant Planner::floats(std::size_t count, float low, float high) {
  return store(bytes_in(random.uniform(count, low, high)));
}

void Planner::fill(Rope& rope) {
  rope = {floats(rope.num_pairs(), 0, 1), 1.1F, std::nullopt, rope.axes};
  for (std::int32_t& axis : rope.axes) axis = random.below(kRopeAxes);
}

Constant Planner::store(const Bytes& bytes) {
  Bytes& constants = result.constants;
  const std::size_t offset = round_up(constants.size(), kAlignment);
  constants.resize(offset);
  constants.insert(constants.end(), bytes.begin(), bytes.end());
  return {.offset = offset, .size = bytes.size()};
}

RandomPlan make_plan(const Case& test, Side side, int rank) {
  Planner planner{test, side == Side::kGpu};
  Plan& plan = planner.result.plan;
  plan = {.target = planner.on_gpu ? "cuda" : "cpu",
          .vocab_size = test.vocab_size * test.ranks,
          .rank = rank,
          .world_size = test.ranks,
          .first_logit = test.vocab_size * rank,
          .num_logits = test.vocab_size,
          .logits_width = round_up(test.vocab_size, 64),
          .operations = test.operations};
  for_each_field<Value>(plan.operations,
                        [](Value& value, FieldUse /*use*/) { value.rows = Rows::kTokens; });
  for (Operation& operation : plan.operations) {
    planner.is_last = &operation == &plan.operations.back();
    std::visit([&](auto& op) { fill(op, planner); }, operation.op);
    place_values(operation, planner.on_gpu, planner.result);
  }
  return std::move(planner.result);
}

}  // namespace trtstack::self_test
