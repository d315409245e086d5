// What the cuda and tensorrt targets' devices share: all of a step but the model's own kernels.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "backends/cuda/block_copier.h"
#include "backends/cuda/decode_graphs.h"
#include "backends/cuda/gpu_collective.h"
#include "backends/cuda/selected_candidates.h"
#include "backends/cuda/speculation.h"
#include "backends/cuda/step_inputs.h"
#include "backends/cuda/step_outputs.h"
#include "backends/cuda/step_timer.h"

namespace trtstack::cuda {

// Everything goes to one stream, and the host runs a step ahead. Among several ranks, each gathers
// all the logits and draws the same tokens, so none waits for the host to learn them.
class GpuDevice : public Device {
 public:
  std::int32_t max_steps_in_flight() const final { return kStepsInFlight; }
  std::int32_t max_rows_ahead() const final { return speculation_ ? speculation_->max_rows() : 0; }
  MemoryUsage memory_usage() const final { return allocator_.usage(); }
  std::size_t free_memory() const final { return allocator_.free_bytes(); }
  std::size_t default_kv_bytes() const final { return allocator_.default_kv_bytes(); }

  std::optional<StepRoom> survey(std::span<const Plan> plans, int rank) final;
  void join(const Membership& membership, const StepLimits& limits) final;
  DeviceBuffer allocate(std::size_t bytes, std::string_view purpose) final {
    allocator_.spare_the_system(bytes, purpose);
    return allocator_.device(bytes, purpose);
  }
  void warm_up(std::span<const Kernel> kernels) override;
  void submit(const Batch& batch, std::span<const Kernel> kernels) final;
  StepResult collect() final;
  StepTimes step_times() const final { return times_; }

  std::string kv_identity() const final;
  void read_block(std::int32_t group, BlockId block, std::span<std::byte> destination) final {
    block_copier_->read(group, block, destination);
  }
  void write_block(std::int32_t group, BlockId block, std::span<const std::byte> source) final {
    block_copier_->write(group, block, source);
  }

 protected:
  // With kRehearsed, each graph's step is run once before it is captured.
  enum class Capture : std::uint8_t { kDirect, kRehearsed };

  // Throws unless there is a usable card. `target` is for the messages.
  GpuDevice(std::string_view target, const ExecutorConfig& config, Capture capture);

  // What bind() will allocate for each row of the arena.
  virtual std::size_t workspace_bytes_per_row(const Plan& /*plan*/) const { return 0; }
  // bind() calls this. `attention` has one for each paged_kv group; all but `limits` outlive this.
  void set_up_steps(const Plan& plan, const StepLimits& limits, const MemoryMap& memory,
                    std::span<PagedAttention> attention);
  // After that, if the kernels take work lists and positions that are made on the device.
  void set_up_speculation(const StepLimits& limits, std::span<PagedAttention> attention);
  // Waits for the steps in flight. A destructor calls it before what they use is freed.
  void drain();
  // Later steps are timed, and use no graphs: events lie between their kernels.
  void time_steps();

  int card() const { return card_; }
  Allocator& allocator() { return allocator_; }
  const DeviceStep& step() const { return step_; }
  SelectedCandidates& candidates() { return candidates_; }

 private:
  static int slot_of(std::uint64_t step) { return static_cast<int>(step % kStepsInFlight); }
  int next_slot() const { return slot_of(submitted_); }
  void capture_graphs(std::span<const Kernel> kernels, const Batch* only_for);
  void make_room(const Batch& batch, std::span<const Kernel> kernels);
  bool plans_by_rows(const Batch& batch) const;
  DecodeGraphs& graphs_for(const Batch& batch);
  std::optional<int> bucket_for(const Batch& batch) const;
  void stage(const Batch& batch, std::optional<int> bucket);
  void run(std::span<const Kernel> kernels);
  void gather_logits();
  void mark_time();
  void meet_ranks() const;
  void check_ranks() const;
  std::optional<StepDeadline::Timed> against_deadline() const;
  void wait_among_ranks(int slot) const;
  void abandon_steps();
  void copy_blocks() const;
  void forward_tokens(const Batch& batch) const;
  template <class Work>
  void draining_on_error(const Work& work);

  int card_;
  Capture capture_;
  Stream stream_;
  Allocator allocator_;
  SelectedCandidates candidates_;
  // These two only among several ranks. The graphs hold the collective's work, and so go first.
  std::optional<Membership> membership_;
  std::unique_ptr<GpuCollective> collective_;
  DeviceStep step_;
  const Plan* plan_ = nullptr;
  const MemoryMap* memory_ = nullptr;
  int tokens_per_block_ = 0;
  std::optional<StepInputs> inputs_;
  std::optional<StepOutputs> outputs_;
  std::optional<BlockCopier> block_copier_;
  DecodeGraphs graphs_;
  std::optional<Speculation> speculation_;
  bool expects_drafts_;
  DecodeGraphs row_graphs_;  // of steps that are planned by rows
  std::optional<StepTimer> timer_;
  StepTimes times_;
  int max_decode_rows_ = 0;
  bool has_hung_ = false;
  std::uint64_t submitted_ = 0;
  std::uint64_t collected_ = 0;
};

}  // namespace trtstack::cuda
