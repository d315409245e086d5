// What the self-test runs: one operation of a plan, with its shapes and formats but not its data.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/engine/cuda_layouts.h"
#include "runtime/engine/plan.h"

namespace trtstack::self_test {

// Of the operations' constants, only their presence counts, and a Rope's size; of their values,
// only the widths, and which are float32.
struct Case {
  DataType type = DataType::kFloat16;  // of the GPU's activations
  // One; or two, where the first's kernel does some of the second's work, or writes its KV.
  std::vector<Operation> operations;
  std::optional<KvGroup> kv_group;  // for attention
  bool is_sampler = false;          // its operation is then only a means
  std::int32_t vocab_size = 64;     // on each rank
  std::int32_t ranks = 1;
  std::vector<KvGroup> latent_groups;  // those that its operation names
  bool has_adapters = false;

  template <class Op>
  const Op* only() const {
    return operations.size() == 1 ? std::get_if<Op>(&operations.front().op) : nullptr;
  }
};

inline bool has_groups(const Weight& weight) {
  return bytes_of(weight.element, 2) == 1 || is_block_fp8(weight);
}

// Whether some card rounds the input to E4M3 for this weight.
inline bool rounds_to_fp8(const Weight& weight) {
  return has_fp8_activations(weight) || weight.activations == ActivationFormat::kFloat8Blocks;
}

// It says all that decides which kernels run, so cases of one name are alike.
std::string case_name(const Case& test);

// Gives attention that shares KV the operation that writes it. Other cases stay as they are.
Case with_kv_writer(Case test);

Case sampler_case(DataType type, std::int32_t vocab_size);
// It needs a sound embedding too, and so comes after that.
Case forwarding_case();

// Every operation in every format, and the all-reduce where `cards` is more than one.
std::vector<Case> catalog(int cards);
// The distinct operations of an engine's ranks, and its sampler.
std::vector<Case> cases_of(std::span<const Plan> plans);

}  // namespace trtstack::self_test
