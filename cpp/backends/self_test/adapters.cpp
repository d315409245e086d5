#include "backends/self_test/adapters.h"

#include <cmath>

#include "backends/self_test/random_data.h"
#include "runtime/ranks/adapter_packing.h"

namespace trtstack::self_test {
namespace {

constexpr int kHighRank = 530;  // takes the GPU's kernel a second pass

// It moves an output by about a third of an input's size.
AdapterPart random_part(MatrixShape shape, int first, int step, int rank, bool is_one_hot,
                        Random& random) {
  AdapterPart part{.rank = rank};
  for (int output = first; output < shape.outputs; output += step) part.outputs.push_back(output);
  const float a = is_one_hot ? 1 : 1 / std::sqrt(static_cast<float>(shape.inputs));
  const float b = 1 / std::sqrt(static_cast<float>(rank));
  part.a = random.uniform(static_cast<std::size_t>(rank) * shape.inputs, -a, a);
  part.b = random.uniform(part.outputs.size() * rank, -b, b);
  return part;
}

}  // namespace

void add_adapter_cases(Catalog& catalog) {
  const std::size_t first = catalog.cases.size();
  const Weight wide{.element = catalog.type};
  const auto product = [&](const Weight& format, std::int32_t outputs, std::int32_t inputs) {
    return LinearOp{.weight = shaped(format, outputs, inputs),
                    .input = catalog.rows(inputs),
                    .output = catalog.rows(outputs)};
  };
  LinearOp gated = product(wide, 576, 288);
  gated.bias = kPresent;
  gated.activation = Activation::kSilu;
  gated.gated = true;
  catalog.add(gated);
  LinearOp head = product(wide, 80, 64);
  head.output.dtype = DataType::kFloat32;
  catalog.add(head);
  catalog.add(product(
      {.element = DataType::kFloat8E4M3, .activations = ActivationFormat::kFloat8Rows}, 64, 128));
  catalog.add(EmbeddingOp{.table = shaped(wide, 64, 96), .output = catalog.rows(96)});
  catalog.add(ExpertsOp{.experts = {2, {shaped(wide, 64, 64), shaped(wide, 64, 32)}},
                        .first_expert = 1,
                        .num_experts = 3,
                        .top_k = 2,
                        .router_logits = {.dtype = DataType::kFloat32, .width = 16},
                        .input = catalog.rows(64),
                        .output = catalog.rows(64)});
  for (Case& test : std::span(catalog.cases).subspan(first)) test.has_adapters = true;
}

// The first has parts that alternate, and gains. The second has one part, of the later outputs.
std::vector<Adapter> random_adapters(const Plan& plan) {
  Random random(2);
  std::vector<Adapter> adapters(2);
  const Operation& operation = plan.operations.front();
  const bool is_one_hot = std::holds_alternative<EmbeddingOp>(operation.op);
  for (std::int32_t matrix = 0; const MatrixShape shape : adaptable_matrices(operation)) {
    adapters[0].push_back({.matrix = matrix,
                           .parts = {random_part(shape, 0, 2, 8, is_one_hot, random),
                                     random_part(shape, 1, 2, 20, is_one_hot, random)},
                           .gains = random.uniform(shape.outputs, 0.5F, 1.5F)});
    const int rank = shape.outputs == 80 ? kHighRank : 16;
    adapters[1].push_back(
        {.matrix = matrix++, .parts = {random_part(shape, 40, 1, rank, is_one_hot, random)}});
  }
  return adapters;
}

Steps adapter_steps(const Case& test, bool is_emulated) {
  Steps steps;
  for (const std::vector<int>& lengths :
       {std::vector{1, 1, 1, 1, 1}, {3, 2, is_emulated ? 14 : 300, 1}}) {
    Batch& batch = steps.batches.emplace_back();
    for (int index = 0; const int length : lengths) {
      const auto first = static_cast<std::int32_t>(batch.tokens.size());
      const int which = index++ % 3;
      batch.slices.push_back({.first_token = first,
                              .num_tokens = length,
                              .adapter = which == 1 ? kNoAdapter : which / 2 * kAdapterSpacing});
      for (int i = first; i < first + length; ++i)
        batch.tokens.push_back(7 * (i + 3) % test.vocab_size);
    }
  }
  return steps;
}

}  // namespace trtstack::self_test
