// The cases in which rows have LoRA adapters.
#pragma once

#include <vector>

#include "backends/self_test/catalog.h"
#include "backends/self_test/steps.h"

namespace trtstack::self_test {

// Between them, they run all of the adapters' GPU code.
void add_adapter_cases(Catalog& catalog);

// The two that a case's rows take. Plans of the same shapes get the same ones.
std::vector<Adapter> random_adapters(const Plan& plan);

// Each takes the place that is its index times this.
inline constexpr AdapterPlace kAdapterSpacing = 4096;
inline constexpr std::size_t kAdapterPoolBytes =
    std::size_t{2} * kAdapterSpacing * kAdapterAlignment;

// Slices with either adapter and with none: of one token each, which a graph serves, and longer.
Steps adapter_steps(const Case& test, bool is_emulated);

}  // namespace trtstack::self_test
