// The reference for one expert is a pair of linear layers, which linear_test.cpp judges.
#include <algorithm>
#include <cmath>

#include "cpp/cpu/matrices.h"
#include "cpp/routing_reference.h"

namespace trtstack::testing {
namespace {

constexpr int kInputWidth = 40;
constexpr int kHidden = 35;
constexpr int kExperts = 6;
constexpr int kRouterWidth = 8;
constexpr int kTopK = 3;

struct ExpertsShape {
  DataType element;
  bool normalize = true;
  int first_expert = 0;
  int num_held = kExperts;
  bool is_sigmoid = false;  // in groups, with a scale and an addend
};

struct Mixture {
  explicit Mixture(const ExpertsShape& shape, int threads = 1)
      : rig(threads),
        op{.first_expert = shape.first_expert,
           .num_experts = kExperts,
           .top_k = kTopK,
           .normalize = shape.normalize,
           .activation = Activation::kGeluTanh,
           .router_logits = rig.value(kRouterWidth),
           .input = rig.value(kInputWidth),
           .output = rig.value(kInputWidth)} {
    const Value hidden = rig.value(kHidden);
    for (int e = 0; e < shape.num_held; ++e) {
      Expert expert{
          add_matrix(rig, shape.element, 2 * kHidden, kInputWidth, Codes::kRandom, e).weight,
          add_matrix(rig, shape.element, kInputWidth, kHidden, Codes::kRandom, e).weight};
      if (e == 1) {
        expert.gate_up.pre_quant_scale = rig.constant(random_floats(kInputWidth, 1));
        expert.down.pre_quant_scale = rig.constant(random_floats(kHidden, 2));
      }
      op.experts.push_back(expert);
      alone.push_back(rig.value(kInputWidth));
      const LinearOp up{.weight = expert.gate_up,
                        .activation = op.activation,
                        .gated = true,
                        .input = op.input,
                        .output = hidden};
      const LinearOp down{.weight = expert.down, .input = hidden, .output = alone.back()};
      rig.plan.operations.insert(rig.plan.operations.end(), {{"up", up}, {"down", down}});
    }
    if (shape.is_sigmoid) {
      bias = random_floats(kExperts, 7);
      for (float& each : bias) each = each / 4 - 1;
      op.sigmoid = {rig.constant(bias), 3, 2};
      op.scale = 2.5F;
      op.addend = alone.front();
    }
    rig.plan.operations.push_back({"experts", op});
    rig.bind();
  }

  std::vector<float> run(std::span<const float> x, std::span<const float> logits) {
    const auto num_rows = static_cast<int>(x.size() / kInputWidth);
    rig.write(op.input, x);
    rig.write(op.router_logits, logits);
    rig.run(batch_of(num_rows));
    return rig.read(op.output, num_rows);
  }

  // For the last run.
  std::vector<double> expected(std::span<const float> logits) const {
    const auto num_rows = static_cast<int>(logits.size() / kRouterWidth);
    std::vector<double> output(num_rows * kInputWidth);
    if (op.addend) std::ranges::copy(rig.read(*op.addend, num_rows), output.begin());
    for (int row = 0; row < num_rows; ++row, logits = logits.subspan(kRouterWidth)) {
      const RoutingRule rule{kTopK, op.normalize, bias, op.sigmoid ? 3 : 1, op.sigmoid ? 2 : 1};
      for (const auto& [id, weight] : rule.choose(logits.first(kExperts))) {
        const int held = id - op.first_expert;
        if (held < 0 || held >= std::ssize(alone)) continue;
        const std::vector<float> y = rig.read(alone[held], row + 1);
        for (int i = row * kInputWidth; i < (row + 1) * kInputWidth; ++i) {
          output[i] += op.scale * weight * y[i];
        }
      }
    }
    return output;
  }

  Rig rig;
  ExpertsOp op;
  std::vector<float> bias;
  std::vector<Value> alone;  // what each expert makes of every row
};

// Coarse, so that many tie. The padding would win if it were read.
std::vector<float> router_logits(int num_rows) {
  std::vector<float> logits = random_floats(num_rows * kRouterWidth, 3);
  for (int i = 0; i < std::ssize(logits); ++i) {
    logits[i] = i % kRouterWidth < kExperts ? std::rint(2 * logits[i]) / 2 : 50;
  }
  return logits;
}

TEST_CASE("experts give the weighted sum of the chosen ones that this rank holds") {
  const KernelChoice kernels = each_kernel_set();
  for (const DataType element : kElements) {
    for (const ExpertsShape& shape :
         {ExpertsShape{element}, ExpertsShape{element, false}, ExpertsShape{element, true, 2, 2},
          ExpertsShape{element, true, 1, 4, true}, ExpertsShape{element, false, 0, 6, true}}) {
      Mixture mixture(shape);
      for (const int num_rows : {1, 29}) {
        INFO(std::string(name_of(element)), " ", shape.normalize, " ", shape.num_held);
        const std::vector<float> logits = router_logits(num_rows);
        const std::vector<float> y = mixture.run(random_floats(num_rows * kInputWidth, 4), logits);
        CHECK(worst_error(y, mixture.expected(logits)) < 1e-6);
      }
    }
  }
}

TEST_CASE("a row's experts give the same bits in any batch, on any threads") {
  constexpr int kRows = 300;  // so that an expert has several bands
  const std::vector<float> x = random_floats(kRows * kInputWidth, 5);
  const std::vector<float> logits = router_logits(kRows);
  for (const DataType element : {DataType::kBFloat16, DataType::kInt4}) {
    const std::vector<float> whole = Mixture({element}).run(x, logits);
    Mixture threaded({element}, 3);
    for (const int count : {1, 2, 7, 50, kRows}) {
      const std::vector<float> y = threaded.run(std::span(x).last(count * kInputWidth),
                                                std::span(logits).last(count * kRouterWidth));
      CHECK(same_bits(y, std::span(whole).last(count * kInputWidth)));
    }
  }
}

TEST_CASE("a router logit that is NaN spoils its own row and no other") {
  ExpertsShape shape{DataType::kFloat32};
  SUBCASE("softmax") {}
  SUBCASE("sigmoid") { shape.is_sigmoid = true; }
  Mixture mixture(shape);
  const std::vector<float> x = random_floats(2 * kInputWidth, 6);
  std::vector<float> logits = router_logits(2);
  const std::vector<float> clean = mixture.run(x, logits);
  logits[kExperts - 1] = NAN;
  const std::vector<float> y = mixture.run(x, logits);
  CHECK(std::isnan(y.front()));
  CHECK(same_bits(std::span(y).last(kInputWidth), std::span(clean).last(kInputWidth)));
}

}  // namespace
}  // namespace trtstack::testing
