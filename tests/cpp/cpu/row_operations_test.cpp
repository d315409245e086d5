#include <cmath>

#include "cpp/cpu/matrices.h"

namespace trtstack::testing {
namespace {

TEST_CASE("an embedding adds the rows of its token and its position") {
  for (const DataType element : kElements) {
    for (const int width : {37, 64}) {
      Rig rig;
      const Matrix table = add_matrix(rig, element, 41, width);
      const Matrix positions = add_matrix(rig, DataType::kFloat16, 20, width);
      const Value output = rig.value(width);
      rig.plan.operations = {{"embed", EmbeddingOp{.table = table.weight,
                                                   .position_table = positions.weight,
                                                   .output = output}}};
      rig.bind();
      rig.run({.tokens = {40, 0, 17}, .slices = {{0, 2, 18}, {2, 1, 3}}});

      std::vector<double> expected;
      for (const auto& [token, position] : {std::pair{40, 18}, {0, 19}, {17, 3}}) {
        for (int c = 0; c < width; ++c) {
          expected.push_back(table.values[token * width + c] +
                             positions.values[position * width + c]);
        }
      }
      CHECK(worst_error(rig.read(output, 3), expected) < 2e-7);
    }
  }
}

TEST_CASE("an embedding is scaled, and is zero for a token of another rank") {
  Rig rig;
  const Matrix table = add_matrix(rig, DataType::kFloat32, 20, 5);
  const Value output = rig.value(5);
  rig.plan.operations = {
      {"embed",
       EmbeddingOp{.table = table.weight, .first_token = 30, .scale = 4, .output = output}}};
  rig.bind();
  rig.run({.tokens = {29, 30, 49, 50}, .slices = {{0, 4}}});

  std::vector<double> expected(4 * 5);
  for (int c = 0; c < 5; ++c) {
    expected[5 + c] = 4 * table.values[c];
    expected[10 + c] = 4 * table.values[19 * 5 + c];
  }
  CHECK(worst_error(rig.read(output, 4), expected) == 0);
}

std::vector<double> normalized(NormKind kind, const std::vector<double>& rows, int width) {
  std::vector<double> output;
  for (std::span rest(rows); !rest.empty(); rest = rest.subspan(width)) {
    double mean = 0;
    double variance = 0;
    for (const double x : rest.first(width)) mean += kind == NormKind::kLayer ? x / width : 0;
    for (const double x : rest.first(width)) variance += (x - mean) * (x - mean) / width;
    for (const double x : rest.first(width))
      output.push_back((x - mean) / std::sqrt(variance + 0.25));
  }
  return output;
}

TEST_CASE("norms match float64") {
  constexpr int kRows = 400;
  constexpr int kWidth = 53;
  const std::vector<float> x = random_floats(kRows * kWidth, 1);
  const std::vector<float> residual = random_floats(kRows * kWidth, 2);
  const std::vector<float> scale = random_floats(kWidth, 3);
  const std::vector<float> bias = random_floats(kWidth, 4);
  for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
    for (const int extras : {0, 1, 2}) {  // nothing; a residual; a residual and its sum
      Rig rig(2);
      NormOp op{.kind = kind,
                .epsilon = 0.25F,
                .scale = rig.constant(scale),
                .input = rig.value(kWidth),
                .output = rig.value(kWidth)};
      if (kind == NormKind::kLayer) op.bias = rig.constant(bias);
      if (extras >= 1) op.residual = rig.value(kWidth);
      if (extras == 2) op.sum = rig.value(kWidth);
      rig.plan.operations = {{"norm", op}};
      rig.bind();
      rig.write(op.input, x);
      if (op.residual) rig.write(*op.residual, residual);
      rig.run(batch_of(kRows));

      std::vector<double> sum(x.begin(), x.end());
      for (std::size_t i = 0; op.residual && i < sum.size(); ++i) sum[i] += residual[i];
      std::vector<double> expected = normalized(kind, sum, kWidth);
      for (std::size_t i = 0; i < sum.size(); ++i) {
        expected[i] = expected[i] * scale[i % kWidth] + (op.bias ? bias[i % kWidth] : 0);
      }
      CHECK(worst_error(rig.read(op.output, kRows), expected) < 1e-6);
      if (op.sum) CHECK(worst_error(rig.read(*op.sum, kRows), sum) < 1e-7);
    }
  }
}

TEST_CASE("a step selects its output rows, returns logits without padding, and forwards tokens") {
  Rig rig;
  const Matrix table = add_matrix(rig, DataType::kFloat32, 9, 9);
  const Value embedded = rig.value(9);
  rig.plan.operations = {{"embed", EmbeddingOp{.table = table.weight, .output = embedded}},
                         {"select", SelectRowsOp{embedded, rig.logits(7, 2)}}};
  rig.bind();
  const auto logits_of = [&](int token) { return std::span(table.values).subspan(token * 9, 7); };

  const StepResult first = rig.run({.tokens = {1, 2, 3},
                                    .slices = {{0, 3}},
                                    .output_rows = {0, 2},
                                    .samples = {{.output = 0}, {.output = 1, .given_token = 5}},
                                    .returned_logits = {1}});
  CHECK(worst_error(first.logits, logits_of(3)) == 0);

  const StepResult second = rig.run({.tokens = {0},
                                     .forwarded_tokens = {{.token = 0, .sample = 1}},
                                     .slices = {{0, 1, 3}},
                                     .output_rows = {0},
                                     .returned_logits = {0}});
  CHECK(worst_error(second.logits, logits_of(5)) == 0);
  CHECK(second.samples.empty());
}

}  // namespace
}  // namespace trtstack::testing
