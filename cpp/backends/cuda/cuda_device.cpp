// The cuda target's Device: everything goes to one stream, and the host runs a step ahead.
#include <algorithm>
#include <optional>
#include <stdexcept>

#include "backends/cuda/card.h"
#include "backends/cuda/decode_graphs.h"
#include "backends/cuda/kernel_binder.h"
#include "backends/cuda/step_inputs.h"
#include "backends/cuda/step_outputs.h"
#include "backends/loadable.h"
#include "batch_ops/batch_ops.h"

namespace trtstack::cuda {
namespace {

class CudaDevice final : public Device {
 public:
  CudaDevice() : card_(find_card()), stream_(make_stream()) { step_.stream = stream_.get(); }
  ~CudaDevice() override { drain(); }

  std::int32_t max_steps_in_flight() const override { return kStepsInFlight; }
  MemoryUsage memory_usage() const override { return allocator_.usage(); }
  std::size_t free_memory() const override { return free_device_memory(); }
  std::size_t default_kv_bytes() const override { return free_device_memory(); }

  DeviceBuffer allocate(std::size_t bytes, std::string_view purpose) override {
    return allocator_.device(bytes, purpose);
  }

  const std::byte* load_constants(std::span<const std::byte> constants) override {
    constants_ = allocate(constants.size(), "the weights (build with a smaller --qformat)");
    check(cudaMemcpyAsync(constants_.get(), constants.data(), constants.size(),
                          cudaMemcpyHostToDevice, step_.stream),
          "uploading the weights");
    check(cudaStreamSynchronize(step_.stream), "uploading the weights");
    return constants_.get();
  }

  std::vector<Kernel> bind(const Plan& plan, const StepLimits& limits,
                           const MemoryMap& memory) override {
    max_decode_rows_ = std::min(limits.max_slices, limits.max_tokens);
    binder_.emplace(plan, limits, memory, step_, allocator_);
    inputs_.emplace(allocator_, limits, memory, binder_->attention());
    outputs_.emplace(allocator_, plan, limits, memory.logits);
    return binder_->bind_all();
  }

  void warm_up(std::span<const Kernel> kernels) override {
    const ProfilerRange range("capture graphs");
    Batch empty;
    empty.block_tables.resize(binder_->attention().size());
    graphs_.capture(max_decode_rows_, step_.stream, [&](int rows) {
      inputs_->stage(empty, rows, next_slot(), step_);
      for (const Kernel& kernel : kernels) kernel();
    });
  }

  void submit(const Batch& batch, std::span<const Kernel> kernels) override {
    const ProfilerRange range("submit");
    draining_on_error([&] {
      check(cudaSetDevice(card_), "choosing the device");
      if (inputs_->make_room(batch, step_.stream)) warm_up(kernels);
      const std::optional<int> bucket = graphs_.bucket_for(batch);
      inputs_->stage(batch, bucket, next_slot(), step_);
      inputs_->upload(step_.stream);
      binder_->copy_blocks();
      forward_tokens(batch);
      if (bucket) {
        graphs_.launch(*bucket, step_.stream);
      } else {
        for (const Kernel& kernel : kernels) kernel();
      }
      outputs_->enqueue(batch, step_, next_slot());
    });
    ++submitted_;
  }

  StepResult collect() override {
    const ProfilerRange range("collect");
    StepResult result;
    draining_on_error([&] { result = outputs_->wait(slot_of(collected_)); });
    ++collected_;
    return result;
  }

 private:
  static int slot_of(std::uint64_t step) { return static_cast<int>(step % kStepsInFlight); }
  int next_slot() const { return slot_of(submitted_); }

  void forward_tokens(const Batch& batch) const {
    if (batch.forwarded_tokens.empty()) return;
    launch_forward_tokens(step_.tokens, step_.forwarded_tokens,
                          static_cast<int>(batch.forwarded_tokens.size()),
                          outputs_->latest_samples(), step_.stream);
  }

  void drain() {
    report(cudaStreamSynchronize(step_.stream), "finishing the steps in flight");
    collected_ = submitted_;
  }

  template <class Work>
  void draining_on_error(const Work& work) {
    try {
      work();
    } catch (...) {
      drain();
      throw;
    }
  }

  int card_;
  Stream stream_;
  Allocator allocator_;
  DeviceBuffer constants_;
  Step step_;
  std::optional<KernelBinder> binder_;
  std::optional<StepInputs> inputs_;
  std::optional<StepOutputs> outputs_;
  DecodeGraphs graphs_;
  int max_decode_rows_ = 0;
  std::uint64_t submitted_ = 0;
  std::uint64_t collected_ = 0;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] OpenDevice trtstack_open_device;

void trtstack_open_device(const ExecutorConfig& config, std::unique_ptr<Device>& device) {
  if (config.num_threads) {
    throw std::invalid_argument("num_threads is for the cpu target, and this is a cuda engine");
  }
  device = std::make_unique<CudaDevice>();
}

}  // namespace trtstack::cuda
