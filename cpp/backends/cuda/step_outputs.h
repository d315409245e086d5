// Samples a step's logits on the device, and brings the results back.
#pragma once

#include <array>

#include "backends/cuda/handles.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/staging_buffer.h"
#include "backends/cuda/step.h"

namespace trtstack::cuda {

class StepOutputs {
 public:
  // `logits` is [outputs, whole_logits_width(plan)].
  StepOutputs(Allocator& allocator, const Plan& plan, const StepLimits& limits,
              const float* logits);

  // Of device memory, for each of StepLimits::max_outputs.
  static std::size_t bytes_per_output(const Plan& plan);

  // Allocates whatever enqueue() will need.
  void make_room(const Batch& batch, int slot);
  // Enqueues sampling, and the copies into the host's `slot`.
  void enqueue(const Batch& batch, const DeviceStep& step, int slot);
  bool is_done(int slot) const;
  // Waits for them.
  StepResult wait(int slot) const;

  // On the device: what the step before sampled, until the next enqueue().
  const SampledToken* latest_samples() const;

 private:
  struct Slot {
    DeviceBuffer results;  // pinned: the samples, then the alternatives
    DeviceBuffer logits;   // pinned, and grown when a step returns more rows than any before
    std::size_t logits_capacity = 0;
    Event done;
    StepResult views;
  };

  void return_samples(const Batch& batch, const DeviceStep& step, Slot& slot);
  void return_logits(const Batch& batch, cudaStream_t stream, Slot& slot);

  Allocator& allocator_;
  const float* logits_;
  std::int32_t vocab_size_;
  std::int64_t logits_width_;
  bool returns_logits_;  // one rank is enough
  DeviceBuffer results_;
  DeviceBuffer workspace_;
  std::array<Slot, kStepsInFlight> slots_;
};

}  // namespace trtstack::cuda
