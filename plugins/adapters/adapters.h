// Adds each row's LoRA adapter to a finished product, in one launch for all rows and adapters.
//
// The launch depends on the shape and the row count alone, so a CUDA graph can hold it. A row's
// bits depend on neither the other rows nor their adapters, and a row with none is not touched.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "common/half_type.h"
#include "common/slot_tile.h"
#include "runtime/adapter_layout.h"

namespace trtstack::cuda {

// output = gains * (output - bias + B (scale * A input)) + bias, as PackedPatch describes. A and B
// are row-major and of `type`, and each part's ranks are a multiple of kAdapterRankTile. Pointers
// are to device memory, and matrices are dense and aligned to 16 bytes.
struct AdapterProduct {
  HalfType type = HalfType::kFloat16;
  int rows = 0;
  int n = 0;  // a multiple of 8
  int k = 0;  // a multiple of 32, but in an embedding
  const std::byte* pool = nullptr;
  const AdapterPlace* places = nullptr;  // [rows]
  int operation = 0;
  int matrix = 0;

  const void* input = nullptr;        // [rows, k]
  const float* fp8_scales = nullptr;  // [rows]; with them, the input is E4M3
  // In the input's place, for an embedding: a row is `scale` at its token - first_token.
  const std::int32_t* tokens = nullptr;
  int first_token = 0;
  float scale = 1;

  const float* bias = nullptr;
  void* output = nullptr;  // [rows, n]
  bool float32_output = false;

  // For experts, the output has a row for each slot, and `rows` counts those of all tiles. A slot
  // takes places[slot_rows[slot]], and matrix 2 * expert + `matrix`.
  const SlotTile* tiles = nullptr;
  int tile_rows = 0;
  const std::int32_t* slot_rows = nullptr;
  bool gathers = false;  // whether it reads input[slot_rows[slot]] too
};

void launch_adapters(const AdapterProduct& product, cudaStream_t stream);

}  // namespace trtstack::cuda
