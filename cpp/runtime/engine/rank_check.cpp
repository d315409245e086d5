#include "runtime/engine/rank_check.h"

#include <functional>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "support/message.h"

namespace trtstack {
namespace {

auto sums_of(const Plan& plan) {
  std::vector<std::tuple<Rows, DataType, std::int32_t>> sums;
  for (const Operation& operation : plan.operations) {
    if (const auto* op = std::get_if<AllReduceOp>(&operation.op)) {
      sums.emplace_back(op->input.rows, op->input.dtype, op->input.width);
    }
  }
  return sums;
}

// Only the number of heads may differ between ranks.
auto groups_of(const Plan& plan) {
  std::vector<std::tuple<std::int32_t, std::int32_t, DataType, std::optional<std::int32_t>>> groups;
  groups.reserve(plan.kv_groups.size());
  for (const KvGroup& group : plan.kv_groups) {
    groups.emplace_back(group.num_layers, group.head_size, group.dtype, group.window);
  }
  return groups;
}

// A TensorRT engine's collectives cannot be seen, but one command builds the same on every rank.
std::string build_of(const Plan& plan) {
  return plan.tensorrt ? plan.tensorrt->rebuild_command : "";
}

}  // namespace

void check_next_rank(std::span<const Plan> plans, std::int32_t world_size) {
  const Plan& plan = plans.back();
  const auto rank = std::ssize(plans) - 1;
  if (plan.rank != rank || plan.world_size != world_size) {
    throw std::runtime_error(message("it holds rank ", plan.rank, " of ", plan.world_size,
                                     ", not rank ", rank, " of ", world_size));
  }
  const auto require_same = [&](std::string_view what, const auto& property) {
    if (std::invoke(property, plan) == std::invoke(property, plans.front())) return;
    throw std::runtime_error(message("it differs from rank 0 in its ", what));
  };
  require_same("target", &Plan::target);
  require_same("vocabulary", &Plan::vocab_size);
  require_same("max_short_length", &Plan::max_short_length);
  require_same("KV groups", groups_of);
  require_same("all-reduces", sums_of);
  require_same("build options", build_of);

  const auto end_of = [](const Plan& of) { return of.first_logit + of.num_logits; };
  const std::int32_t start = rank == 0 ? 0 : end_of(plans[rank - 1]);
  if (plan.first_logit != start) {
    throw std::runtime_error(
        message("its logits start at token ", plan.first_logit, ", not at ", start));
  }
  if (rank == world_size - 1 && end_of(plan) != plan.vocab_size) {
    throw std::runtime_error(
        message("its logits end at token ", end_of(plan), ", not at ", plan.vocab_size));
  }
}

}  // namespace trtstack
