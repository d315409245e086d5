// A step's speculation on the device. It follows Batch::links, plans attention for rows whose
// positions the host does not know, and runs the plan's draft head.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "backends/cuda/decode_graphs.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/step.h"
#include "backends/cuda/step_outputs.h"
#include "speculation/speculation.h"

namespace trtstack::cuda {

// Its calls change the step that the kernels see, and enqueue on that step's stream.
class Speculation {
 public:
  // Enqueues kernels for the step as it is, and gathers any logits.
  using RunPass = std::function<void(std::span<const Kernel>)>;

  // All but `limits` outlive this.
  Speculation(const Plan& plan, const StepLimits& limits, const MemoryMap& memory,
              std::span<PagedAttention> attention, Allocator& allocator, DeviceStep& step,
              StepOutputs& outputs, RunPass run_pass);

  int max_rows() const { return max_rows_; }
  // Whether it is a step of few rows that verifies drafts, or goes on from one that did.
  bool plans_by_rows(const Batch& batch) const;

  // Makes the step's attention that of its staged rows, whose work lists plan_rows() will fill.
  void attend_by_rows();
  // `most_positions` bounds the sum of the rows' contexts.
  void plan_rows(std::int64_t most_positions);
  void resume(const Batch& batch);
  // Once the step has been sampled. `kernels` are the whole plan's.
  void finish(const Batch& batch, std::span<const Kernel> kernels, int slot);
  // The slot's step has ended.
  void add_guesses(int slot, StepResult& result) const;

  // The step has been staged since its buffer last moved.
  void capture_head(std::span<const Kernel> kernels);
  void drop_graphs() { head_graphs_ = {}; }

 private:
  struct Group {
    bool is_the_heads = false;
    DeviceBuffer work_list;    // unless it is latent
    DeviceBuffer head_tables;  // [max_tokens]
  };

  struct Slot {
    DeviceBuffer guesses;  // pinned
    std::size_t num_guesses = 0;
    Event began;
    Event ended;
  };

  // What the head's passes need of the model's step, once they have replaced it.
  struct ModelRows {
    const std::int32_t* positions = nullptr;
    std::vector<GroupStep> groups;
    std::int64_t positions_each = 0;  // on average, at most
  };

  LinkArguments links_of(const Batch& batch) const;
  void run_head(const Batch& batch, std::span<const Kernel> kernels);
  void run_head_pass(HeadRowArguments rows, bool plans, std::span<const Kernel> kernels);
  void use_head_rows(int rows, int outputs);
  void use_own_work_list(std::size_t group);
  std::int32_t* head_array(int index) const;
  SampledToken* guesses() const { return reinterpret_cast<SampledToken*>(guesses_.get()); }

  const Plan& plan_;
  StepLimits limits_;
  const MemoryMap& memory_;
  std::span<PagedAttention> attention_;
  DeviceStep& step_;
  StepOutputs& outputs_;
  RunPass run_pass_;
  int max_rows_;

  std::vector<Group> groups_;
  DeviceBuffer verdicts_;
  // These only with a draft head.
  DeviceBuffer head_arrays_;  // see head_array()
  DeviceBuffer head_specs_;
  DeviceBuffer guesses_;  // [depth, num_guessers_], of the latest step
  int num_guessers_ = 0;
  ModelRows model_;
  DecodeGraphs head_graphs_;  // of the pass that guesses
  std::array<Slot, kStepsInFlight> slots_;
};

// The sum of the contexts of a batch's rows, as the host knows them.
std::int64_t positions_seen(const Batch& batch);

}  // namespace trtstack::cuda
