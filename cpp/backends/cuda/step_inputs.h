// Turns a Batch into the DeviceStep that kernels read.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backends/cuda/staging_buffer.h"
#include "backends/cuda/step.h"
#include "runtime/ranks/device.h"

namespace trtstack::cuda {

class StepInputs {
 public:
  // Room for a slice's table, sample and adjustments in a usual step.
  static constexpr std::size_t kBytesPerOutput = 8192;

  // `attention` has an entry for each KV group. All but `plan` and `limits` outlive this.
  StepInputs(Allocator& allocator, const Plan& plan, const StepLimits& limits,
             const MemoryMap& memory, std::span<PagedAttention> attention);

  // Grows the buffer for a batch with unusually long tables or many adjustments. Returns whether
  // it did, which moves every address.
  bool make_room(const Batch& batch, cudaStream_t stream);

  // Fills the host copy `slot` and points `step` at its place on the device. With `padded_rows`,
  // single-token slices in the null block bring the tokens and the outputs up to that number.
  void stage(const Batch& batch, std::optional<int> padded_rows, int slot, DeviceStep& step);
  void upload(cudaStream_t stream) const { buffer_.upload(stream); }

 private:
  template <class T>
  const T* copy_in(const std::vector<T>& values);
  void stage_rows(const Batch& batch, DeviceStep& step);
  void stage_rope_rows(const Batch& batch, DeviceStep& step);
  void stage_group(const Batch& batch, std::size_t group, DeviceStep& step);
  void stage_block_copies(const Batch& batch, std::size_t group, GroupStep& step);
  void stage_sampling(const Batch& batch, DeviceStep& step);

  Allocator& allocator_;
  const MemoryMap& memory_;
  std::span<PagedAttention> attention_;
  bool has_long_rope_;
  std::size_t fixed_bytes_;
  StagingBuffer buffer_;
  std::vector<AttentionSlice> slices_;  // kept for its capacity
};

}  // namespace trtstack::cuda
