#include "backends/self_test/random_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "backends/self_test/random_matrix.h"
#include "support/arithmetic.h"

namespace trtstack::self_test {
namespace {

// An engine's own scalars give way to these, at which each feature changes the result.
constexpr float kEpsilon = 0.05F;
constexpr float kSoftCap = 2;
constexpr float kStaticFp8Scale = 0x1p-4F;
constexpr std::int32_t kWindow = 77;

class Planner {
 public:
  Planner(const Case& test, Side side) : test_(test), on_gpu_(side == Side::kGpu) {}

  RandomPlan make(int rank) && {
    Plan& plan = result_.plan;
    plan = {.target = on_gpu_ ? "cuda" : "cpu",
            .vocab_size = test_.vocab_size * test_.ranks,
            .rank = rank,
            .world_size = test_.ranks,
            .first_logit = test_.vocab_size * rank,
            .num_logits = test_.vocab_size,
            .logits_width = round_up(test_.vocab_size, 64),
            .operations = test_.operations};
    for (Operation& operation : plan.operations) {
      is_last_ = &operation == &plan.operations.back();
      std::visit([this](auto& op) { fill(op); }, operation.op);
    }
    return std::move(result_);
  }

 private:
  void fill(EmbeddingOp& op) {
    op.first_token = test_.vocab_size / 4;
    op.table.rows = test_.vocab_size / 2;
    op.scale = 1.5F;
    fill(op.table, op.table.rows);
    if (op.position_table) {
      op.position_table->rows = kEmbeddedPositions;
      fill(*op.position_table, kEmbeddedPositions);
    }
    place_output(op.output);
  }

  void fill(NormOp& op) {
    op.epsilon = kEpsilon;
    op.scale = floats(op.input.width, 0.5F, 1.5F);
    if (op.bias) op.bias = floats(op.input.width, -1, 1);
    place_input(op.input);
    if (op.residual) place_input(*op.residual);
    if (op.sum) place_output(*op.sum);
    place_output(op.output);
  }

  void fill(LinearOp& op) {
    const std::int32_t distinct =
        is_last_ ? std::min(op.weight.rows, kOutputPeriod) : op.weight.rows;
    fill(op.weight, distinct);
    if (op.bias) {
      op.bias = store(
          repeated(bytes_in(random_.uniform(distinct, -1, 1)), op.weight.rows * sizeof(float)));
    }
    if (op.soft_cap) op.soft_cap = kSoftCap;
    op.output.width = op.weight.rows / (op.gated ? 2 : 1);
    if (result_.outputs.empty()) {
      place_input(op.input);
    } else {
      op.input = result_.outputs.back();
      result_.outputs.pop_back();
    }
    place_output(op.output);
  }

  void fill(AttentionOp& op) {
    KvGroup& group = result_.plan.kv_groups.emplace_back(*test_.kv_group);
    group.num_layers = 2;
    if (group.window) group.window = kWindow;
    op.kv_group = 0;
    op.kv_layer = 1;
    op.scale = 1.5F / std::sqrt(static_cast<float>(group.head_size));
    const bool is_fp8 = group.dtype == DataType::kFloat8E4M3;
    op.k_scale = is_fp8 ? 0.125F : 1;
    op.v_scale = is_fp8 ? 0.03125F : 1;
    if (op.soft_cap) op.soft_cap = kSoftCap;
    if (op.qk_norm) {
      op.qk_norm = {floats(group.head_size, 0.5F, 1.5F), floats(group.head_size, 0.5F, 1.5F),
                    kEpsilon};
    }
    if (op.rope) op.rope = {floats(op.rope->num_pairs(), 0, 1), 1.1F};
    place_input(op.qkv);
    place_output(op.output);
  }

  void fill(SelectRowsOp& op) {
    place_input(op.input);
    place_output(op.output, Rows::kOutputs);
  }

  void fill(ExpertsOp& op) {
    for (Expert& expert : op.experts) {
      fill(expert.gate_up, expert.gate_up.rows);
      fill(expert.down, expert.down.rows);
    }
    place_input(op.router_logits);
    place_input(op.input);
    place_output(op.output);
  }

  void fill(AllReduceOp& op) {
    place_input(op.input);
    place_output(op.output);
  }

  // On the GPU its rows repeat after `distinct`, and on the CPU it has no more.
  void fill(Weight& weight, std::int32_t distinct) {
    const RandomMatrix matrix(weight, distinct, test_.type, random_);
    const PackedArrays arrays = on_gpu_ ? matrix.for_gpu() : matrix.for_cpu();
    const auto store_all = [&](const Bytes& pattern) -> std::optional<Constant> {
      if (pattern.empty()) return std::nullopt;
      return on_gpu_ ? store(repeated(pattern, pattern.size() * weight.rows / distinct))
                     : store(pattern);
    };
    weight.layout = arrays.layout;
    weight.data = *store_all(arrays.data);
    weight.scales = store_all(arrays.scales);
    weight.zero_points = store_all(arrays.zero_points);
    if (weight.permutation) weight.permutation = store(bytes_in(shuffled(weight.columns)));
    if (weight.pre_quant_scale) {  // powers of two, which leave FP8 inputs exact
      std::vector<float> factors(weight.columns);
      for (float& factor : factors) factor = random_.below(2) == 0 ? 0.5F : 1;
      weight.pre_quant_scale = store(bytes_in(factors));
    }
    if (weight.activations == ActivationFormat::kFloat8Static) {
      weight.activation_scale = kStaticFp8Scale;
    }
    if (on_gpu_) return;
    weight.rows = distinct;
    weight.element = DataType::kFloat32;
    weight.group_size = weight.columns;
    weight.activations = ActivationFormat::kUnquantized;
  }

  std::vector<std::int32_t> shuffled(int count) {
    std::vector<std::int32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (int i = 1; i < count; ++i) std::swap(order[i], order[random_.below(i + 1)]);
    return order;
  }

  Constant floats(std::size_t count, float low, float high) {
    return store(bytes_in(random_.uniform(count, low, high)));
  }

  Constant store(const Bytes& bytes) {
    Bytes& constants = result_.constants;
    const std::size_t offset = round_up(constants.size(), kAlignment);
    constants.resize(offset);
    constants.insert(constants.end(), bytes.begin(), bytes.end());
    return {.offset = offset, .size = bytes.size()};
  }

  const Value& place(Value& value, Rows rows) {
    std::size_t& arena = result_.plan.arena_bytes_per_row;
    value.rows = rows;
    if (!on_gpu_) value.dtype = DataType::kFloat32;
    value.offset = arena;
    arena += bytes_of(value.dtype, value.width);
    return value;
  }
  void place_input(Value& value) { result_.inputs.push_back(place(value, Rows::kTokens)); }
  void place_output(Value& value, Rows rows = Rows::kTokens) {
    result_.outputs.push_back(place(value, rows));
  }

  const Case& test_;
  bool on_gpu_;
  bool is_last_ = false;
  Random random_{1};
  RandomPlan result_;
};

}  // namespace

RandomPlan make_plan(const Case& test, Side side, int rank) {
  return Planner(test, side).make(rank);
}

}  // namespace trtstack::self_test
