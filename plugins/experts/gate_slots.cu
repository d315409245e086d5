// Gating as a kernel of its own, with the bits that it has within the first product.
#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "experts/gating.cuh"
#include "experts/stages.h"

namespace trtstack::cuda::experts {
namespace {

constexpr int kGatingThreads = 128;

// A block takes one row of one tile.
template <typename T>
__global__ void __launch_bounds__(kGatingThreads)
    gate_slots(uint4* output, const uint4* sums, const Routing routing, const Gating gating) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int block = static_cast<int>(blockIdx.x);
  const SlotTile tile = routing.tiles[block / routing.tile_rows];
  const int within = block - tile.first_tile * routing.tile_rows;
  if (within >= tile.num_slots) return;
  const std::int64_t slot = tile.first_slot + within;
  const int vectors = gating.width / kVectorSize;
  for (int i = static_cast<int>(threadIdx.x); i < vectors; i += kGatingThreads) {
    const std::int64_t at = slot * vectors + i;
    output[at] = gating.gate.is_gated ? gate_vector<T>(gating, sums + 2 * at, tile.expert,
                                                       routing.slot_rows + slot, i * kVectorSize)
                                      : activate_vector<T>(gating, sums[at]);
  }
}

}  // namespace

void launch_gating(const Product& gate_up, const void* sums, const Routing& routing,
                   cudaStream_t stream) {
  dispatch(gate_up.type, [&]<typename T>() {
    launch(gate_slots<T>, {dim3(routing.max_tiles * routing.tile_rows), dim3(kGatingThreads)},
           stream, static_cast<uint4*>(gate_up.output), static_cast<const uint4*>(sums), routing,
           gate_up.gating);
  });
}

}  // namespace trtstack::cuda::experts
