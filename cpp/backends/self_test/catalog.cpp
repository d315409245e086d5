#include "backends/self_test/catalog.h"

#include "backends/self_test/adapters.h"
#include "backends/self_test/operations.h"

namespace trtstack::self_test {

std::vector<Weight> Catalog::formats() const {
  return {{.element = type},
          {.element = DataType::kInt8},
          {.element = DataType::kFloat8E4M3},
          {.element = DataType::kFloat8E4M3, .activations = ActivationFormat::kFloat8Rows},
          {.element = DataType::kFloat8E4M3, .group_size = 64},
          {.element = DataType::kFloat8E4M3,
           .group_size = 128,
           .activations = ActivationFormat::kFloat8Blocks},
          {.element = DataType::kLut4, .group_size = 32},
          {.element = DataType::kMxfp4, .group_size = 32},
          {.element = DataType::kNvfp4, .group_size = 16},
          {.element = DataType::kInt4, .group_size = 128},
          {.element = DataType::kInt4,
           .group_size = 32,
           .zero_points = kPresent,
           .permutation = kPresent,
           .pre_quant_scale = kPresent}};
}

Weight shaped(Weight format, std::int32_t outputs, std::int32_t inputs) {
  format.rows = outputs;
  format.columns = inputs;
  if (format.group_size == 0) format.group_size = inputs;
  return format;
}

std::vector<Case> catalog(int cards) {
  std::vector<Case> cases;
  for (const std::int32_t vocab_size : {1003, 151'936}) {
    cases.push_back(sampler_case(DataType::kFloat16, vocab_size));
  }
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16}) {
    Catalog catalog{type, cards, cases};
    for_each_operation_type([&]<class Op>(const Op& /*op*/) { add_cases<Op>(catalog); });
    add_adapter_cases(catalog);
  }
  cases.push_back(forwarding_case());
  return cases;
}

}  // namespace trtstack::self_test
