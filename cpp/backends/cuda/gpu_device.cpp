#include "backends/cuda/gpu_device.h"

#include <algorithm>
#include <stdexcept>

#include "backends/cuda/card.h"
#include "batch_ops/batch_ops.h"
#include "runtime/message.h"

namespace trtstack::cuda {
namespace {

int card_for(std::string_view target, const ExecutorConfig& config) {
  if (config.num_threads) {
    throw std::invalid_argument(
        message("num_threads is for the cpu target, and this is a ", target, " engine"));
  }
  return find_card(target);
}

void run(std::span<const Kernel> kernels) {
  for (const Kernel& kernel : kernels) kernel();
}

}  // namespace

GpuDevice::GpuDevice(std::string_view target, const ExecutorConfig& config, Capture capture)
    : card_(card_for(target, config)), capture_(capture), stream_(make_stream()) {
  step_.stream = stream_.get();
}

void GpuDevice::set_up_steps(const Plan& plan, const StepLimits& limits, const MemoryMap& memory,
                             std::span<PagedAttention> attention) {
  plan_ = &plan;
  memory_ = &memory;
  attention_ = attention;
  max_decode_rows_ = std::min(limits.max_slices, limits.max_tokens);
  inputs_.emplace(allocator_, limits, memory, attention);
  outputs_.emplace(allocator_, plan, limits, memory.logits);
}

void GpuDevice::warm_up(std::span<const Kernel> kernels) {
  const ProfilerRange range("capture graphs");
  Batch empty;
  empty.block_tables.resize(attention_.size());
  const auto prepare = [&](int rows) {
    inputs_->stage(empty, rows, next_slot(), step_);
    if (capture_ == Capture::kDirect) return;
    inputs_->upload(step_.stream);
    run(kernels);  // padding rows write to nothing but the null block
    check(cudaStreamSynchronize(step_.stream), "rehearsing a step");
  };
  graphs_.capture(max_decode_rows_, step_.stream, prepare, [&] { run(kernels); });
}

template <class Work>
void GpuDevice::draining_on_error(const Work& work) {
  try {
    work();
  } catch (...) {
    drain();
    throw;
  }
}

void GpuDevice::submit(const Batch& batch, std::span<const Kernel> kernels) {
  const ProfilerRange range("submit");
  draining_on_error([&] {
    check(cudaSetDevice(card_), "choosing the device");
    if (inputs_->make_room(batch, step_.stream)) warm_up(kernels);
    const std::optional<int> bucket = graphs_.bucket_for(batch);
    inputs_->stage(batch, bucket, next_slot(), step_);
    inputs_->upload(step_.stream);
    copy_blocks();
    forward_tokens(batch);
    if (bucket) {
      graphs_.launch(*bucket, step_.stream);
    } else {
      run(kernels);
    }
    outputs_->enqueue(batch, step_, next_slot());
  });
  ++submitted_;
}

StepResult GpuDevice::collect() {
  const ProfilerRange range("collect");
  StepResult result;
  draining_on_error([&] { result = outputs_->wait(slot_of(collected_)); });
  ++collected_;
  return result;
}

void GpuDevice::drain() {
  report(cudaStreamSynchronize(step_.stream), "finishing the steps in flight");
  collected_ = submitted_;
}

void GpuDevice::copy_blocks() const {
  for (std::size_t i = 0; i < attention_.size(); ++i) {
    const GroupStep& group = step_.groups[i];
    if (group.num_block_copies == 0) continue;
    const KvPool& pool = memory_->kv_pools[i];
    launch_block_copies(pool.data, plan_->kv_groups[i].num_layers, pool.num_blocks + 1,
                        attention_[i].block_bytes(), group.block_copies, group.num_block_copies,
                        step_.stream);
  }
}

void GpuDevice::forward_tokens(const Batch& batch) const {
  if (batch.forwarded_tokens.empty()) return;
  launch_forward_tokens(step_.tokens, step_.forwarded_tokens,
                        static_cast<int>(batch.forwarded_tokens.size()), outputs_->latest_samples(),
                        step_.stream);
}

}  // namespace trtstack::cuda
