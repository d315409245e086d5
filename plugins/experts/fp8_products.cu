// The grouped products on FP8 tensor cores. Before each, a kernel gathers or gates its input, and
// rounds it.
#include "block_fp8_gemm/rounding.cuh"
#include "experts/gating.cuh"
#include "experts/stages.h"

namespace trtstack::cuda {
namespace experts {
namespace {

// A block takes one row of one tile. For kGated, `input` is [slots, 2 k] gates and ups, and
// otherwise the layer's.
template <typename T, bool kGated>
__global__ void __launch_bounds__(block_fp8::kRoundingThreads)
    round_experts_input(const block_fp8::RoundedInput to, const T* input, const Routing routing,
                        const Gating gating) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int block = static_cast<int>(blockIdx.x);
  const SlotTile tile = routing.tiles[block / routing.tile_rows];
  const int within = block - tile.first_tile * routing.tile_rows;
  if (within >= tile.num_slots) return;
  const std::int64_t slot = tile.first_slot + within;
  block_fp8::round_row<T>(to, slot, std::int64_t{4} * tile.first_slot + within, [&](int column) {
    if constexpr (kGated) {
      if (!gating.gate.is_gated) {
        return activate_vector<T>(gating,
                                  *reinterpret_cast<const uint4*>(input + slot * to.k + column));
      }
      return gate_vector<T>(gating,
                            reinterpret_cast<const uint4*>(input + 2 * (slot * to.k + column)),
                            tile.expert, routing.slot_rows + slot, column);
    } else {
      const std::int64_t row = routing.slot_rows[slot];
      return *reinterpret_cast<const uint4*>(input + row * to.k + column);
    }
  });
}

}  // namespace

void launch_fp8_product(const Product& product, const Product& gate_up, const Routing& routing,
                        int max_slots, void* workspace, cudaStream_t stream) {
  auto* pairs = static_cast<std::uint16_t*>(workspace);
  const void* input = product.is_gate_up ? product.input : pairs;
  const block_fp8::RoundedInput rounded(pairs + std::int64_t{max_slots} * gate_up.n, product.k,
                                        max_slots);
  dispatch(product.type, [&]<typename T>() {
    launch(product.is_gate_up ? round_experts_input<T, false> : round_experts_input<T, true>,
           block_fp8::rounding_shape(routing.max_tiles * routing.tile_rows, product.k), stream,
           rounded, static_cast<const T*>(input), routing, gate_up.gating);
  });
  block_fp8::multiply({.type = product.type,
                       .rows = max_slots,
                       .n = product.n,
                       .k = product.k,
                       .output = product.is_gate_up ? pairs : product.output,
                       .output_stride = product.n},
                      rounded,
                      block_fp8::Groups{product.weights.fp8_description,
                                        product.weights.format == WeightFormat::kBlockE4m3,
                                        routing.tiles, routing.max_tiles, routing.tile_rows},
                      stream);
}

}  // namespace experts

std::vector<std::byte> describe_fp8_experts(WeightFormat format,
                                            std::span<const ExpertArrays> experts, int n, int k) {
  std::vector<BlockFp8Weight> weights;
  for (const ExpertArrays& arrays : experts) {
    weights.push_back({arrays.data, arrays.scales, format == WeightFormat::kBlockE4m3});
  }
  return block_fp8::describe_experts(weights, n, k);
}

}  // namespace trtstack::cuda
