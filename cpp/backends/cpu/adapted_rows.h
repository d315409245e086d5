// What the step's adapters add to one product. Each row's sums run in one order, whatever rows are
// beside it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/kernels/kernel_set.h"
#include "backends/cpu/thread_pool.h"
#include "runtime/ranks/device.h"

namespace trtstack::cpu {

AdapterFormat adapter_format();

// For each product: start(), add() its rows in order, shrink() or look_up(), and then expand().
class AdaptedRows {
 public:
  // Some outputs of some rows. All are in whole panels, as kStreamedPanels at most.
  struct Piece {
    int first_row;
    int num_rows;
    int first_output;
    int num_outputs;
    float* y;  // at the first of both
    std::ptrdiff_t y_stride;
  };

  using Addresses = std::array<std::uintptr_t, 1024>;

  AdaptedRows(const KernelSet& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  // Is told of the plan's linear operations, in their order.
  void add_linear(std::size_t operation, int width) { linears_.push_back({operation, width}); }

  void start(const std::byte* adapters, std::size_t operation);
  // Returns whether the adapter changes that matrix of the operation.
  bool add(int row, AdapterPlace place, int matrix);
  bool empty() const { return runs_.empty(); }

  // Multiplies each row of `inputs` [rows, width] by its A.
  void shrink(const float* inputs, int width);
  // The same for one-hot rows, at tokens[row] - first_token. One outside the width is zero.
  void look_up(const std::int32_t* tokens, int first_token, int width, float scale);
  // y = gains * (y + B t). Any threads may call it.
  void expand(const Piece& piece) const;
  // Lists what expand(piece) reads, and the piece's share of the next linear operation's A, as
  // IntegerProduct::upcoming. The product has `all_outputs`. Returns how many addresses.
  int list_upcoming(const Piece& piece, int all_outputs, Addresses& addresses) const;

 private:
  // Consecutive rows with one patch.
  struct Run {
    const std::byte* adapter;
    const PackedPatch* patch;
    int first_row;
    int num_rows;
    std::size_t first_value = 0;  // of its t [num_rows, patch->num_ranks]
    std::span<const std::byte> next_a{};
  };

  struct Linear {
    std::size_t operation;
    int width;
  };

  struct ShrinkItem {
    const Run* run;
    int first_rank;
  };

  void make_room();
  void find_next_factors();
  std::span<const Run> runs_of(const Piece& piece) const;
  void shrink(const ShrinkItem& item, const float* inputs, int width);
  void expand(const Run& run, const Piece& piece, std::ptrdiff_t prefetch_distance) const;

  const KernelSet& kernels_;
  ThreadPool& pool_;
  const std::byte* adapters_ = nullptr;
  std::size_t operation_ = 0;
  std::vector<Linear> linears_;
  std::vector<Run> runs_;
  std::vector<ShrinkItem> items_;
  std::vector<LoneProducts::Row> lone_rows_;
  std::vector<float> values_;
};

}  // namespace trtstack::cpu
