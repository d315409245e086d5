#include "backends/cuda/gpu_device.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <thread>

#include "backends/cuda/card.h"
#include "batch_ops/batch_ops.h"
#include "collective/all_reduce.h"
#include "support/code_hashes.h"
#include "support/message.h"

namespace trtstack::cuda {
namespace {

// Once the collectives are aborted, a card that works finishes its steps well within this time.
constexpr std::chrono::seconds kLongestDrain{5};

int card_for(std::string_view target, const ExecutorConfig& config) {
  if (config.num_threads) {
    throw std::invalid_argument(
        message("num_threads is for the cpu target, and this is a ", target, " engine"));
  }
  return find_card(target);
}

}  // namespace

GpuDevice::GpuDevice(std::string_view target, const ExecutorConfig& config, Capture capture)
    : card_(card_for(target, config)),
      capture_(capture),
      stream_(make_stream()),
      expects_drafts_(config.speculative_config.has_value()) {
  step_.stream = stream_.get();
}

std::optional<StepRoom> GpuDevice::survey(std::span<const Plan> plans, int rank) {
  const Plan& plan = plans[rank];
  std::size_t bytes_per_output = StepInputs::kBytesPerOutput + StepOutputs::bytes_per_output(plan);
  if (plan.world_size > 1) {
    check(cudaSetDevice(choose_cards(card_, plan.world_size)[rank]), "choosing the device");
    bytes_per_output += GpuCollective::bytes_per_output(plans);
  }
  return StepRoom{.free_bytes = free_memory(),
                  .bytes_per_row = workspace_bytes_per_row(plan),
                  .bytes_per_output = bytes_per_output};
}

void GpuDevice::join(const Membership& membership, const StepLimits& limits) {
  const std::vector<int> cards = choose_cards(card_, membership.group.size());
  card_ = cards[membership.rank];
  check(cudaSetDevice(card_), "choosing the device");
  stream_ = make_stream();
  step_.stream = stream_.get();
  membership_.emplace(membership);
  collective_ = std::make_unique<GpuCollective>(
      membership, cards, limits.max_outputs, allocator_, step_.stream,
      AllReduceWays{.opens_peer_memory = candidates_.may_take(kPeerAllReduce) ||
                                         candidates_.may_take(kPeerAllReduceWithNorm)});
  step_.peers = collective_->peers();
}

void GpuDevice::set_up_steps(const Plan& plan, const StepLimits& limits, const MemoryMap& memory,
                             std::span<PagedAttention> attention) {
  plan_ = &plan;
  memory_ = &memory;
  tokens_per_block_ = limits.tokens_per_block;
  max_decode_rows_ = std::min(limits.max_slices, limits.max_tokens);
  inputs_.emplace(allocator_, plan, limits, memory, attention);
  outputs_.emplace(allocator_, plan, limits,
                   collective_ ? collective_->whole_logits() : memory.logits);
  block_copier_.emplace(card_, plan, limits.tokens_per_block, memory, allocator_);
}

void GpuDevice::set_up_speculation(const StepLimits& limits, std::span<PagedAttention> attention) {
  expects_drafts_ |= plan_->draft_head.has_value();
  speculation_.emplace(*plan_, limits, *memory_, attention, allocator_, step_, *outputs_,
                       [this](std::span<const Kernel> kernels) {
                         const ActingRank acting(collective_.get());
                         for (const Kernel& kernel : kernels) kernel();
                         if (step_.num_outputs > 0) gather_logits();
                       });
}

std::string GpuDevice::kv_identity() const {
  return message(kind_of_card(card_), ", CUDA ", CUDART_VERSION, ", code ", gpu_code_hash());
}

void GpuDevice::run(std::span<const Kernel> kernels) {
  const ActingRank acting(collective_.get());
  for (const Kernel& kernel : model_part_of(*plan_, kernels)) {
    mark_time();
    kernel();
  }
  mark_time();
  gather_logits();
}

void GpuDevice::gather_logits() {
  if (collective_) collective_->gather_logits(memory_->logits, step_.num_outputs, step_.stream);
}

void GpuDevice::time_steps() {
  graphs_ = {};
  row_graphs_ = {};
  if (speculation_) speculation_->drop_graphs();
  timer_.emplace(step_.stream);
}

void GpuDevice::mark_time() {
  if (timer_) timer_->mark();
}

// Allocating or freeing can wait for every GPU, and keep other threads from launching meanwhile. A
// collective that only some ranks have enqueued would then never end, so the ranks meet between.
void GpuDevice::meet_ranks() const {
  if (membership_) membership_->group.meet(membership_->rank);
}

void GpuDevice::check_ranks() const {
  if (!membership_) return;
  if (const auto failure = membership_->group.failure()) throw std::runtime_error(*failure);
}

std::optional<StepDeadline::Timed> GpuDevice::against_deadline() const {
  if (!collective_) return std::nullopt;
  return std::make_optional<StepDeadline::Timed>(collective_->deadline());
}

// Nothing ends a blocking wait for a card that has hung, so this one polls.
void GpuDevice::wait_among_ranks(int slot) const {
  while (membership_ && !outputs_->is_done(slot)) {
    check_ranks();
    std::this_thread::yield();
  }
}

void GpuDevice::warm_up(std::span<const Kernel> kernels) {
  candidates_.take_change();
  capture_graphs(kernels, nullptr);
}

void GpuDevice::capture_graphs(std::span<const Kernel> kernels, const Batch* only_for) {
  if (timer_ || plan_->outputs.pooled) return;  // pooling never decodes
  const SelectedCandidates::InUse in_use(candidates_);
  const ProfilerRange range("capture graphs");
  Batch empty;
  empty.block_tables.resize(plan_->kv_groups.size());
  const auto prepare = [&](int rows) {
    inputs_->stage(empty, rows, next_slot(), step_);
    if (capture_ == Capture::kDirect) return;
    meet_ranks();
    const auto timed = against_deadline();
    inputs_->upload(step_.stream);
    run(kernels);  // padding rows write to nothing but the null block
    check(cudaStreamSynchronize(step_.stream), "rehearsing a step");
  };
  graphs_.capture(max_decode_rows_, step_.stream, prepare, [&] { run(kernels); }, only_for);

  if (!speculation_ || !expects_drafts_) return;
  row_graphs_ = {};
  speculation_->drop_graphs();
  if (only_for != nullptr) return;
  const auto prepare_rows = [&](int rows) {
    inputs_->stage(empty, rows, next_slot(), step_, /*by_rows=*/true);
    speculation_->attend_by_rows();
  };
  row_graphs_.capture(speculation_->max_rows(), step_.stream, prepare_rows, [&] { run(kernels); });
  speculation_->capture_head(kernels);
}

bool GpuDevice::plans_by_rows(const Batch& batch) const {
  return speculation_ && speculation_->plans_by_rows(batch);
}

DecodeGraphs& GpuDevice::graphs_for(const Batch& batch) {
  return plans_by_rows(batch) ? row_graphs_ : graphs_;
}

std::optional<int> GpuDevice::bucket_for(const Batch& batch) const {
  return plans_by_rows(batch) ? row_graphs_.bucket_for(static_cast<int>(batch.tokens.size()))
                              : graphs_.bucket_for(batch);
}

void GpuDevice::stage(const Batch& batch, std::optional<int> bucket) {
  const bool by_rows = plans_by_rows(batch);
  inputs_->stage(batch, bucket, next_slot(), step_, by_rows);
  if (by_rows) speculation_->attend_by_rows();
}

void GpuDevice::make_room(const Batch& batch, std::span<const Kernel> kernels) {
  outputs_->make_room(batch, next_slot());
  const bool has_moved = inputs_->make_room(batch, step_.stream);
  if (candidates_.take_change()) {
    capture_graphs(kernels, &batch);
  } else if (has_moved) {
    warm_up(kernels);
  }
  const std::optional<int> bucket = bucket_for(batch);
  if (bucket && batch.has_adapters() && !graphs_for(batch).has_adapted(*bucket)) {
    check(cudaStreamSynchronize(step_.stream), "finishing a step");  // and its collectives
    stage(batch, bucket);
    graphs_for(batch).capture_adapted(*bucket, step_.stream, [&] { run(kernels); });
  }
  meet_ranks();
}

template <class Work>
void GpuDevice::draining_on_error(const Work& work) {
  try {
    const auto timed = against_deadline();
    work();
  } catch (const std::exception& error) {
    if (membership_) {
      // First, since the stream may be waiting for a rank that will not come.
      membership_->group.fail(membership_->rank, error.what());
      abandon_steps();
    } else {
      drain();
    }
    throw;
  }
}

void GpuDevice::submit(const Batch& batch, std::span<const Kernel> kernels) {
  const ProfilerRange range("submit");
  const SelectedCandidates::InUse in_use(candidates_);
  draining_on_error([&] {
    check(cudaSetDevice(card_), "choosing the device");
    check_ranks();
    make_room(batch, kernels);
    const std::optional<int> bucket = bucket_for(batch);
    stage(batch, bucket);
    if (timer_) timer_->begin_step(next_slot());
    mark_time();
    inputs_->upload(step_.stream);
    copy_blocks();
    forward_tokens(batch);
    if (speculation_) speculation_->resume(batch);
    if (plans_by_rows(batch)) speculation_->plan_rows(positions_seen(batch));
    if (bucket) {
      graphs_for(batch).launch(*bucket, step_.has_adapters(), step_.stream);
    } else {
      run(kernels);
    }
    mark_time();
    outputs_->enqueue(batch, step_, next_slot());
    mark_time();
    if (speculation_) speculation_->finish(batch, kernels, next_slot());
    if (plan_->draft_head) mark_time();
    outputs_->mark_end(step_, next_slot());
  });
  ++submitted_;
}

StepResult GpuDevice::collect() {
  const ProfilerRange range("collect");
  StepResult result;
  draining_on_error([&] {
    wait_among_ranks(slot_of(collected_));
    result = outputs_->wait(slot_of(collected_));
    check_ranks();  // an aborted collective lets the step run on with garbage
    if (speculation_) speculation_->add_guesses(slot_of(collected_), result);
    if (timer_) times_ = timer_->read(slot_of(collected_));
  });
  ++collected_;
  return result;
}

void GpuDevice::drain() {
  report(cudaStreamSynchronize(step_.stream), "finishing the steps in flight");
  collected_ = submitted_;
}

// Ranks run no step after a failure, so one that has hung can be left behind.
void GpuDevice::abandon_steps() {
  const auto give_up = std::chrono::steady_clock::now() + kLongestDrain;
  while (!has_hung_ && cudaStreamQuery(step_.stream) == cudaErrorNotReady) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    has_hung_ = std::chrono::steady_clock::now() > give_up;
  }
  collected_ = submitted_;
}

void GpuDevice::copy_blocks() const {
  for (std::size_t i = 0; i < step_.groups.size(); ++i) {
    const GroupStep& group = step_.groups[i];
    if (group.num_block_copies == 0) continue;
    const KvPool& pool = memory_->kv_pools[i];
    const KvGroup& shape = plan_->kv_groups[i];
    launch_block_copies(pool.data, shape.num_layers, pool.num_blocks + 1,
                        shape.bytes_per_token() / shape.num_layers * tokens_per_block_,
                        group.block_copies, group.num_block_copies, step_.stream);
  }
}

void GpuDevice::forward_tokens(const Batch& batch) const {
  if (batch.forwarded_tokens.empty()) return;
  launch_forward_tokens(step_.tokens, step_.forwarded_tokens,
                        static_cast<int>(batch.forwarded_tokens.size()), outputs_->latest_samples(),
                        step_.stream);
}

}  // namespace trtstack::cuda
