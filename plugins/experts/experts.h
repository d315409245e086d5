// A mixture of experts as one operation: route, sort the rows by expert, multiply twice, combine.
//
// The launches depend on the shape and the row count alone, so a CUDA graph can hold them. A row's
// bits depend on neither the other rows nor their number.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "activation/activation.h"
#include "block_fp8_gemm/block_fp8_gemm.h"
#include "common/half_type.h"
#include "common/slot_tile.h"
#include "experts/shape.h"
#include "weight_only_gemm/weight_only_gemm.h"

namespace trtstack::cuda {

// As in NarrowWeight. A 16-bit weight is [n, k], and has no scales.
struct ExpertArrays {
  const void* data = nullptr;
  const void* scales = nullptr;
  const void* zero_points = nullptr;
  const float* row_scales = nullptr;
  LevelTable levels;
};

// One of the two matrices, of all the experts held. They are constants, aligned to 16 bytes.
struct ExpertWeights {
  std::optional<WeightFormat> format;  // unset for the activations' type
  int group_size = 0;                  // where the format has groups
  // The first expert's arrays. Those of the others follow them with no gaps, and its levels are
  // theirs, unless there is a table, which is [num_held] and on the device.
  ExpertArrays first;
  const ExpertArrays* table = nullptr;
  // describe_fp8_experts(), on the device and aligned to 256 bytes. If both matrices have it, their
  // inputs are rounded as block_fp8_gemm's are, and FP8 tensor cores multiply.
  const void* fp8_description = nullptr;
};

// For [n, k] matrices in kE4m3, or kBlockE4m3 in groups of 128, on a card of kSmWithBlockFp8.
std::vector<std::byte> describe_fp8_experts(WeightFormat format,
                                            std::span<const ExpertArrays> experts, int n, int k);

// What FP8 inputs add to experts_workspace_bytes(): gates and ups, and either product's input.
constexpr std::size_t fp8_experts_workspace_bytes(const ExpertsShape& shape, std::size_t max_rows) {
  const std::size_t slots = max_rows * std::min(shape.top_k, shape.num_held);
  return slots * 4 * shape.intermediate_size +
         block_fp8_workspace_bytes(std::max(shape.hidden_size, shape.intermediate_size), slots);
}

// The plan's ExpertsOp says what is computed. Pointers are to device memory.
struct ExpertsArguments {
  HalfType type = HalfType::kFloat16;
  ExpertsShape shape;
  int rows = 0;
  // Optional. Rows from *real_rows on are padding: they wake no expert, and their sum is zero.
  const std::int32_t* real_rows = nullptr;
  bool normalize = true;
  ActivationFunction activation = ActivationFunction::kSilu;

  const void* router_logits = nullptr;  // [rows, num_experts]
  std::int64_t router_stride = 0;       // in elements
  bool float32_router = false;          // or else `type`
  ExpertWeights gate_up;                // [2 * intermediate_size, hidden_size]; rows alternate
  ExpertWeights down;                   // [hidden_size, intermediate_size]

  // Aligned to 16 bytes.
  const void* input = nullptr;  // [rows, hidden_size], dense, as is the output
  void* output = nullptr;
  void* workspace = nullptr;  // needs no initial value; all layers may share one
};

// In place of the softmax.
struct SigmoidRule {
  const float* selection_bias = nullptr;  // [num_experts], a constant
  int num_groups = 1;
  int top_groups = 1;
};

// output = scale * the experts' sum + addend, rounded once
struct ExpertsEpilogue {
  float scale = 1;
  const void* addend = nullptr;  // optional; shaped and aligned as the output is
  // Optional constants, of each expert's output before the sum.
  const float* down_bias = nullptr;      // [num_held, hidden_size], aligned to 16 bytes
  const float* expert_scales = nullptr;  // [num_held]
};

// What is done to gate and up before the activation.
struct ExpertsGate {
  const float* bias = nullptr;  // [num_held, 2 * intermediate_size]: optional, aligned to 16 bytes
  float limit = 0;              // these three are the plan's GateClamp; 0 for none
  float alpha = 1;
  float up_offset = 0;
  bool weighs_input = false;  // a choice's weight multiplies its input, and not its output
  // Without a gate, gate_up has intermediate_size rows, and only the activation applies.
  bool is_gated = true;
};

// One of the two products, once it is enqueued.
struct SlotProduct {
  bool is_gate_up;  // whose input is the layer's, and whose output is still to be gated
  int n;
  int k;
  const void* input;
  void* output;  // [slots, n]
  const SlotTile* tiles;
  int max_tiles;
  int tile_rows;
  const std::int32_t* slot_rows;  // the row that each slot came from
};

// Lets adapters change each product. Rows that they leave alone keep their bits.
struct ExpertsAmendment {
  void* sums = nullptr;  // room for the first product's output
  std::function<void(const SlotProduct&)> enqueue;
};

// Throws std::invalid_argument for a shape, a format or an alignment that the kernels cannot take.
void launch_experts(const ExpertsArguments& arguments, cudaStream_t stream,
                    const std::optional<SigmoidRule>& sigmoid = {},
                    const ExpertsEpilogue& epilogue = {}, const ExpertsGate& gate = {},
                    const ExpertsAmendment& amendment = {});

}  // namespace trtstack::cuda
