// Collects the cases of `trtstack doctor --self-test`.
#pragma once

#include <utility>

#include "backends/self_test/case.h"

namespace trtstack::self_test {

inline constexpr Constant kPresent{};

struct Catalog {
  DataType type;  // of the activations
  int cards;
  std::vector<Case>& cases;

  Case& add(AnyOp op) { return cases.emplace_back(Case{type, {{.op = std::move(op)}}}); }
  Value rows(std::int32_t width) const { return {.dtype = type, .width = width}; }
  // Every format of a matrix.
  std::vector<Weight> formats() const;
};

Weight shaped(Weight format, std::int32_t outputs, std::int32_t inputs);

}  // namespace trtstack::self_test
