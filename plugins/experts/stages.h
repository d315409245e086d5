// What experts.cpp hands to the kernels.
//
// A choice is one of a row's top_k experts. Those that this rank holds get a slot each, and an
// expert's slots are consecutive. Their order within the expert is left to chance, which no result
// can tell: a product treats all its rows alike, and a row finds its own slots again.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/slot_tile.h"
#include "experts/experts.h"

namespace trtstack::cuda::experts {

inline constexpr int kNotHeld = -1;

// A row's choices are in ascending order of expert.
struct Choice {
  std::int32_t expert;  // among those held, or kNotHeld
  float weight;
  std::int32_t slot;
};

inline constexpr int kFewRows = 16;
inline constexpr int kSomeRows = 64;
inline constexpr int kManyRows = 96;  // never with groups, which would spill, as 128 rows do

// In the quick build of the tests, bfloat16 has only the first.
constexpr bool has_every_tile(HalfType type) {
  return TRTSTACK_EVERY_KERNEL != 0 || type == HalfType::kFloat16;
}

// It lies in the workspace.
struct Routing {
  int tile_rows;  // one of the three above, or of block_fp8::kTileRows
  int max_tiles;  // however the rows choose
  SlotTile* tiles;
  Choice* choices;          // [rows, top_k]
  std::int32_t* slot_rows;  // the row that each slot came from
};

struct Gating {
  ActivationFunction activation = ActivationFunction::kIdentity;
  ExpertsGate gate;
  int width = 0;  // of the result
  int top_k = 0;
  const Choice* choices = nullptr;
};

// output[slot] = input[slot] * weights[the slot's expert]^T. Both matrices are dense.
struct Product {
  HalfType type;
  int n;
  int k;
  const ExpertWeights& weights;
  const void* input;
  void* output;
  // The first product reads input[slot_rows[slot]] instead, and applies `gating` to its outputs.
  bool is_gate_up;
  Gating gating;
};

void launch_routing(const ExpertsArguments& arguments, const std::optional<SigmoidRule>& sigmoid,
                    const Routing& routing, cudaStream_t stream);
void launch_product(const Product& product, const Routing& routing, cudaStream_t stream);
// The same with FP8 inputs. The workspace has fp8_experts_workspace_bytes(). The first product
// leaves its sums at its start, in place of its output, and the second gates them.
void launch_fp8_product(const Product& product, const Product& gate_up, const Routing& routing,
                        int max_slots, void* workspace, cudaStream_t stream);
// Makes gate_up.output of its `sums` [slots, n].
void launch_gating(const Product& gate_up, const void* sums, const Routing& routing,
                   cudaStream_t stream);
// `results` is [slots, hidden_size]. With `is_weighed`, the choices' weights are already in them.
void launch_combination(const ExpertsArguments& arguments, const ExpertsEpilogue& epilogue,
                        bool is_weighed, const Routing& routing, const void* results,
                        cudaStream_t stream);

}  // namespace trtstack::cuda::experts
