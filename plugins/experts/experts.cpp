#include "experts/experts.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "block_fp8_gemm/products.h"
#include "experts/stages.h"

namespace trtstack::cuda {
namespace {

using experts::Choice;

constexpr int kMaxRows = 1U << 24U;  // so that an int counts their choices

void require(bool holds, const char* needed, std::int64_t given) {
  if (holds) return;
  throw std::invalid_argument(std::string("CUDA experts need ") + needed + ", not " +
                              std::to_string(given));
}

void require_valid(const ExpertsShape& shape) {
  for (const int size : {shape.hidden_size, shape.intermediate_size}) {
    require(size > 0 && size % 32 == 0, "widths that are multiples of 32", size);
  }
  static_assert(kMaxExperts == 512 && kMaxExpertsPerRow == 32);
  require(shape.num_experts >= 1 && shape.num_experts <= kMaxExperts, "1 to 512 experts",
          shape.num_experts);
  require(shape.top_k >= 1 && shape.top_k <= std::min(shape.num_experts, kMaxExpertsPerRow),
          "a top_k from 1 to 32, and within the number of experts", shape.top_k);
  require(shape.first_expert >= 0, "a first expert of 0 or more", shape.first_expert);
  require(shape.num_held >= 1 && shape.num_held <= shape.num_experts - shape.first_expert,
          "a rank to hold from one expert to all that follow its first", shape.num_held);
}

void require_valid(const SigmoidRule& rule, const ExpertsShape& shape) {
  static_assert(kMaxExpertGroups == 32);
  const int groups = rule.num_groups;
  require(groups >= 1 && groups <= kMaxExpertGroups && shape.num_experts % groups == 0 &&
              shape.num_experts >= 2 * groups,
          "1 to 32 equal groups of two or more", groups);
  require(rule.top_groups >= 1 && rule.top_groups <= groups &&
              shape.top_k <= shape.num_experts / groups * rule.top_groups,
          "top groups that exist, and hold top_k experts", rule.top_groups);
}

void require_valid(const ExpertWeights& weights, int k) {
  const auto [data, scales, zero_points, row_scales, levels] = weights.first;
  if (weights.fp8_description != nullptr && weights.format != WeightFormat::kE4m3 &&
      (weights.format != WeightFormat::kBlockE4m3 || weights.group_size != kFp8Block)) {
    throw std::invalid_argument("FP8 inputs need E4M3 experts, scaled by row or by 128 columns");
  }
  if (weights.format) {
    require_valid(NarrowWeight{*weights.format, data, scales, zero_points, weights.group_size,
                               row_scales, levels},
                  k);
    return;
  }
  require_aligned(data, "weight");
  if (scales != nullptr || zero_points != nullptr) {
    throw std::invalid_argument("16-bit experts can have neither scales nor zero points");
  }
}

bool has_fp8_inputs(const ExpertsArguments& arguments) {
  return arguments.gate_up.fp8_description != nullptr && arguments.down.fp8_description != nullptr;
}

// An expert's weights come from memory once however many tiles it has, since those run side by
// side. Taller tiles spare L2, and shorter ones the tensor cores.
int choose_tile_rows(const ExpertsArguments& arguments) {
  const int mean_slots = arguments.rows * arguments.shape.top_k / arguments.shape.num_experts;
  if (has_fp8_inputs(arguments)) {
    return block_fp8::kTileRows.at(mean_slots <= 12 ? 0 : mean_slots <= 64 ? 1 : 2);
  }
  const auto in_groups = [](const ExpertWeights& weights) {
    return weights.format && has_groups(*weights.format);
  };
  const bool is_grouped = in_groups(arguments.gate_up) || in_groups(arguments.down);
  if (mean_slots <= 12 || !experts::has_every_tile(arguments.type)) return experts::kFewRows;
  return mean_slots <= 128 || is_grouped ? experts::kSomeRows : experts::kManyRows;
}

}  // namespace

void launch_experts(const ExpertsArguments& arguments, cudaStream_t stream,
                    const std::optional<SigmoidRule>& sigmoid, const ExpertsEpilogue& epilogue,
                    const ExpertsGate& gate, const ExpertsAmendment& amendment) {
  const ExpertsShape& shape = arguments.shape;
  require_valid(shape);
  if (sigmoid) require_valid(*sigmoid, shape);
  require_valid(arguments.gate_up, shape.hidden_size);
  require_valid(arguments.down, shape.intermediate_size);
  require(arguments.rows >= 0 && arguments.rows <= kMaxRows, "0 to 2^24 rows", arguments.rows);
  require(arguments.router_stride >= shape.num_experts, "a router logit for each expert",
          arguments.router_stride);
  if (arguments.rows == 0) return;
  require_aligned(arguments.input, "input");
  require_aligned(arguments.output, "output");
  if (epilogue.addend != nullptr) require_aligned(epilogue.addend, "addend");
  if (epilogue.down_bias != nullptr) require_aligned(epilogue.down_bias, "bias");
  if (gate.bias != nullptr) require_aligned(gate.bias, "bias");
  require_aligned(arguments.workspace, "workspace");

  const int max_slots = arguments.rows * std::min(shape.top_k, shape.num_held);
  const int max_active = std::min(max_slots, shape.num_held);
  experts::Routing routing{};
  routing.tile_rows = choose_tile_rows(arguments);
  routing.max_tiles = max_active + (max_slots - max_active) / routing.tile_rows;

  // As experts_workspace_bytes() counts them, the most aligned first.
  static_assert(sizeof(SlotTile) + sizeof(Choice) + sizeof(std::int32_t) == 32);
  const bool in_fp8 = has_fp8_inputs(arguments);
  auto* gated = static_cast<std::uint16_t*>(arguments.workspace) +
                (in_fp8 ? fp8_experts_workspace_bytes(shape, arguments.rows) / 2 : 0);
  std::uint16_t* results = gated + std::int64_t{max_slots} * shape.intermediate_size;
  routing.tiles =
      reinterpret_cast<SlotTile*>(results + std::int64_t{max_slots} * shape.hidden_size);
  routing.choices = reinterpret_cast<Choice*>(routing.tiles + routing.max_tiles);
  routing.slot_rows =
      reinterpret_cast<std::int32_t*>(routing.choices + std::int64_t{arguments.rows} * shape.top_k);

  const experts::Product gate_up{.type = arguments.type,
                                 .n = (gate.is_gated ? 2 : 1) * shape.intermediate_size,
                                 .k = shape.hidden_size,
                                 .weights = arguments.gate_up,
                                 .input = arguments.input,
                                 .output = gated,
                                 .is_gate_up = true,
                                 .gating = {arguments.activation, gate, shape.intermediate_size,
                                            shape.top_k, routing.choices}};
  const experts::Product down{.type = arguments.type,
                              .n = shape.hidden_size,
                              .k = shape.intermediate_size,
                              .weights = arguments.down,
                              .input = gated,
                              .output = results,
                              .is_gate_up = false,
                              .gating = {}};
  experts::launch_routing(arguments, sigmoid, routing, stream);
  const auto multiply = [&](const experts::Product& product) {
    in_fp8 ? experts::launch_fp8_product(product, gate_up, routing, max_slots, arguments.workspace,
                                         stream)
           : experts::launch_product(product, routing, stream);
    if (!amendment.enqueue) return;
    amendment.enqueue({product.is_gate_up, product.n, product.k, product.input, product.output,
                       routing.tiles, routing.max_tiles, routing.tile_rows, routing.slot_rows});
  };
  if (amendment.enqueue) {
    experts::Product ungated = gate_up;
    ungated.output = in_fp8 ? arguments.workspace : amendment.sums;
    ungated.gating = {.gate = {.is_gated = false}, .width = gate_up.n};
    multiply(ungated);
    experts::launch_gating(gate_up, ungated.output, routing, stream);
  } else {
    multiply(gate_up);
  }
  multiply(down);
  experts::launch_combination(arguments, epilogue, gate.weighs_input, routing, results, stream);
}

}  // namespace trtstack::cuda
