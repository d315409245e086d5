// Each file in operations/ specializes these three for its operation.
#pragma once

#include "backends/self_test/catalog.h"
#include "backends/self_test/random_plan.h"

namespace trtstack::self_test {

// Adds the cases that between them run all of its GPU code.
template <class Op>
void add_cases(Catalog& catalog);

// All that decides which kernels run.
template <class Op>
std::string describe(const Op& op, const Case& test);

// Gives it random constants, and scalars at which each feature changes the result. Its values are
// placed afterwards.
template <class Op>
void fill(Op& op, Planner& planner);

// For describe().
std::string note(bool applies, const auto&... text) {
  return applies ? message(", ", text...) : "";
}

std::string format_of(const Weight& weight);
std::string note_of(Activation activation);

}  // namespace trtstack::self_test
