#include <algorithm>
#include <functional>
#include <tuple>
#include <vector>

#include "runtime/engine/plan_check.h"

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
  std::vector<
      std::tuple<std::int32_t, std::int32_t, DataType, std::optional<std::int32_t>, CacheKind>>
      groups;
  groups.reserve(plan.kv_groups.size());
  for (const KvGroup& group : plan.kv_groups) {
    groups.emplace_back(group.num_layers, group.head_size, group.dtype, group.window, group.kind);
  }
  return groups;
}

// Its passes decide how often the ranks meet.
auto head_of(const Plan& plan) {
  const std::optional<DraftHead>& head = plan.draft_head;
  const std::optional<GuessBlock> block = head ? head->block : std::nullopt;
  const auto sums_before = [&](std::int32_t end) {
    return std::ranges::count_if(std::span(plan.operations).first(end), [](const Operation& each) {
      return std::holds_alternative<AllReduceOp>(each.op);
    });
  };
  return std::tuple(head.has_value(), block ? block->size : 0,
                    sums_before(head ? head->first_operation : 0),
                    sums_before(block ? block->first_operation : 0));
}

// A TensorRT engine's collectives cannot be seen, but one command builds the same on every rank.
std::string build_of(const Plan& plan) {
  return plan.tensorrt ? plan.tensorrt->rebuild_command : "";
}

}  // namespace

void check_next_rank(std::span<const Plan> plans, std::int32_t world_size) {
  const Plan& plan = plans.back();
  const auto rank = std::ssize(plans) - 1;
  require(plan.rank == rank && plan.world_size == world_size, "it holds rank ", plan.rank, " of ",
          plan.world_size, ", not rank ", rank, " of ", world_size);
  const auto require_same = [&](std::string_view what, const auto& property) {
    require(std::invoke(property, plan) == std::invoke(property, plans.front()),
            "it differs from rank 0 in its ", what);
  };
  require_same("target", &Plan::target);
  require_same("vocabulary", &Plan::vocab_size);
  require_same("max_short_length", &Plan::max_short_length);
  require_same("image_width", &Plan::image_width);
  require_same("lookahead", lookahead_of);
  require_same("KV groups", groups_of);
  require_same("having a recurrent state", [](const Plan& of) { return of.state_bytes > 0; });
  require_same("all-reduces", sums_of);
  require_same("draft head", head_of);
  require_same("build options", build_of);

  const auto end_of = [](const Plan& of) { return of.first_logit + of.num_logits; };
  const std::int32_t start = rank == 0 ? 0 : end_of(plans[rank - 1]);
  require(plan.first_logit == start, "its logits start at token ", plan.first_logit, ", not at ",
          start);
  require(rank < world_size - 1 || end_of(plan) == plan.vocab_size, "its logits end at token ",
          end_of(plan), ", not at ", plan.vocab_size);
}

}  // namespace trtstack
