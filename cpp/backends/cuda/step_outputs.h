// Samples a step's logits on the device, and brings the results back.
#pragma once

#include <array>
#include <bit>

#include "backends/cuda/handles.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/staging_buffer.h"
#include "backends/cuda/step.h"
#include "sampling/sampling.h"

namespace trtstack::cuda {

class StepOutputs {
 public:
  // `logits` is [outputs, whole_logits_width(plan)].
  StepOutputs(Allocator& allocator, const Plan& plan, const StepLimits& limits, const float* logits)
      : allocator_(allocator),
        logits_(logits),
        vocab_size_(plan.vocab_size),
        returned_width_(plan.returned_width()),
        logits_width_(whole_logits_width(plan)),
        returns_logits_(plan.rank == 0) {
    constexpr std::string_view kPurpose = "sampling (lower max_batch_size)";
    const std::size_t result_bytes = limits.max_outputs * kResultBytes;
    results_ = allocator.device(result_bytes, kPurpose);
    workspace_ =
        allocator.device(sampling_workspace_bytes(limits.max_outputs, plan.vocab_size), kPurpose);
    for (Slot& slot : slots_) {
      slot.results = allocator.pinned(result_bytes);
      slot.done = make_event();
    }
  }

  // Of device memory, for each of StepLimits::max_outputs.
  static std::size_t bytes_per_output(const Plan& plan) {
    return kResultBytes + sampling_workspace_bytes(1, plan.vocab_size);
  }

  // Allocates whatever enqueue() will need.
  void make_room(const Batch& batch, int slot_index) {
    Slot& slot = slots_[slot_index];
    if (!returns_logits_ || batch.returned_logits.size() <= slot.logits_capacity) return;
    const std::size_t rows = std::bit_ceil(batch.returned_logits.size());
    slot.logits = allocator_.pinned(rows * returned_width_ * sizeof(float));
    slot.logits_capacity = rows;
  }

  // Enqueues sampling, and the copies into a slot of the host's.
  void enqueue(const Batch& batch, const DeviceStep& step, int slot_index) {
    Slot& slot = slots_[slot_index];
    slot.views = {};
    if (!batch.samples.empty()) return_samples(batch, step, slot);
    if (returns_logits_ && !batch.returned_logits.empty()) return_logits(batch, step.stream, slot);
  }

  // Samples the logits as they are now, for specs that want no alternatives.
  void draw(const SampleSpec* specs, int count, SampledToken* results,
            const DeviceStep& step) const {
    sample(arguments_for(specs, count, results, step), step.stream);
  }

  void mark_end(const DeviceStep& step, int slot) {
    check(cudaEventRecord(slots_[slot].done.get(), step.stream), "marking a step's end");
  }

  bool is_done(int slot) const {
    const cudaError_t status = cudaEventQuery(slots_[slot].done.get());
    if (status != cudaErrorNotReady) check(status, "running a step");
    cudaGetLastError();  // or CUTLASS might take "not ready" for its own launch's error
    return status == cudaSuccess;
  }

  // Waits for them.
  StepResult wait(int slot) const {
    check(cudaEventSynchronize(slots_[slot].done.get()), "running a step");
    return slots_[slot].views;
  }

  // On the device: what the step before sampled, until the next enqueue().
  const SampledToken* latest_samples() const {
    return reinterpret_cast<const SampledToken*>(results_.get());
  }

 private:
  static constexpr std::size_t kResultBytes =
      sizeof(SampledToken) + kMaxAlternatives * sizeof(Alternative);

  struct Slot {
    DeviceBuffer results;  // pinned: the samples, then the alternatives
    DeviceBuffer logits;   // pinned, and grown when a step returns more rows than any before
    std::size_t logits_capacity = 0;
    Event done;
    StepResult views;
  };

  SamplingArguments arguments_for(const SampleSpec* specs, int count, SampledToken* results,
                                  const DeviceStep& step) const {
    return {.logits = logits_,
            .row_stride = logits_width_,
            .vocab_size = vocab_size_,
            .specs = specs,
            .num_samples = count,
            .adjustments = step.adjustments,
            .masks = step.masks,
            .tokens = step.tokens,
            .output_rows = step.output_rows,
            .results = results,
            .workspace = workspace_.get()};
  }

  void return_samples(const Batch& batch, const DeviceStep& step, Slot& slot) {
    const std::size_t num_samples = batch.samples.size();
    const std::size_t num_alternatives = step.num_alternatives;
    const std::size_t sample_bytes = num_samples * sizeof(SampledToken);
    SamplingArguments arguments =
        arguments_for(step.samples, static_cast<int>(num_samples),
                      reinterpret_cast<SampledToken*>(results_.get()), step);
    arguments.first_alternatives = step.first_alternatives;
    arguments.alternatives = reinterpret_cast<Alternative*>(results_.get() + sample_bytes);
    sample(arguments, step.stream);
    check(cudaMemcpyAsync(slot.results.get(), results_.get(),
                          sample_bytes + num_alternatives * sizeof(Alternative),
                          cudaMemcpyDeviceToHost, step.stream),
          "downloading the samples");
    slot.views.samples = {reinterpret_cast<const SampledToken*>(slot.results.get()), num_samples};
    slot.views.alternatives = {
        reinterpret_cast<const Alternative*>(slot.results.get() + sample_bytes), num_alternatives};
  }

  void return_logits(const Batch& batch, cudaStream_t stream, Slot& slot) {
    const std::size_t rows = batch.returned_logits.size();
    const std::size_t row_bytes = returned_width_ * sizeof(float);
    const std::vector<std::int32_t>& wanted = batch.returned_logits;
    const bool is_dense = logits_width_ == returned_width_;  // adjacent rows then go in one copy
    for (std::size_t i = 0, end = 1; i < rows; i = end++) {
      while (is_dense && end < rows && wanted[end] == wanted[end - 1] + 1) ++end;
      check(cudaMemcpyAsync(slot.logits.get() + i * row_bytes, logits_ + wanted[i] * logits_width_,
                            (end - i) * row_bytes, cudaMemcpyDeviceToHost, stream),
            "downloading logits");
    }
    slot.views.logits = {reinterpret_cast<const float*>(slot.logits.get()), rows * returned_width_};
  }

  Allocator& allocator_;
  const float* logits_;
  std::int32_t vocab_size_;
  std::int32_t returned_width_;
  std::int64_t logits_width_;
  bool returns_logits_;  // one rank is enough
  DeviceBuffer results_;
  DeviceBuffer workspace_;
  std::array<Slot, kStepsInFlight> slots_;
};

}  // namespace trtstack::cuda
