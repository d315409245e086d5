#include "backends/cpu/cpu_device.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <variant>

#include "backends/cpu/context.h"
#include "backends/cpu/core_turn.h"
#include "backends/cpu/head_passes.h"
#include "backends/cpu/shared_memory_collective.h"
#include "backends/cpu/step_sampler.h"
#include "support/host_clock.h"
#include "support/message.h"
#include "support/system_limits.h"

namespace trtstack::cpu {
namespace {

constexpr std::size_t kDefaultKvBytes = std::size_t{1} << 30U;
constexpr int kMaxThreads = 1024;

void require_float32(const Operation& operation) {
  for_each_field<Value>(operation, [&](const Value& value, FieldUse /*use*/) {
    require(value.dtype == DataType::kFloat32 || has_own_type(operation, value),
            "the cpu back end computes in float32, but operation '", operation.name,
            "' has a value of ", name_of(value.dtype));
  });
}

class CpuDevice final : public Device {
 public:
  CpuDevice(std::span<const int> threads_of_ranks, int rank)
      : context_(choose_kernel_set(), threads_of_ranks, rank) {}

  std::int32_t max_steps_in_flight() const override { return 1; }
  MemoryUsage memory_usage() const override {
    return {.cpu = constant_bytes_ + context_.host_memory.bytes_reserved()};
  }

  void join(const Membership& membership, const StepLimits& limits) override {
    membership_.emplace(membership);
    collective_ = std::make_unique<SharedMemoryCollective>(membership, limits, context_);
  }

  const std::byte* load_constants(std::span<const std::byte> constants) override {
    constant_bytes_ = constants.size();
    return constants.data();
  }

  DeviceBuffer allocate(std::size_t bytes, std::string_view purpose) override {
    return context_.host_memory.allocate(bytes, purpose);
  }

  std::vector<Kernel> bind(const Plan& plan, const StepLimits& limits,
                           const MemoryMap& memory) override {
    context_.plan = &plan;
    context_.memory = &memory;
    context_.collective = collective_.get();
    context_.limits = limits;
    world_size_ = plan.world_size;
    for (const KvGroup& group : plan.kv_groups) {
      block_bytes_.push_back(group.bytes_per_token() * limits.tokens_per_block);
    }
    block_bytes_.push_back(plan.state_bytes);
    const float* logits = collective_ ? collective_->whole_logits() : memory.logits;
    sampler_ = std::make_unique<StepSampler>(plan, logits, membership_, context_);
    if (plan.draft_head) {
      head_.emplace(logits, context_, [this](const Batch& pass, std::span<const Kernel> kernels) {
        begin_step(pass);
        for (const Kernel& kernel : kernels) kernel();
        if (!pass.output_rows.empty()) gather_logits();
      });
    }
    std::vector<Kernel> kernels;
    kernels.reserve(plan.operations.size());
    for (const Operation& operation : plan.operations) {
      require_float32(operation);
      context_.index = kernels.size();
      kernels.push_back(std::visit([this](const auto& op) { return bind_operation(op, context_); },
                                   operation.op));
    }
    return kernels;
  }

  // The system counts the weights' pages as available, but every step reads them. Ranks
  // have equal shares.
  std::size_t free_memory() const override {
    const std::size_t available = available_memory() / world_size_;
    return available - std::min(available, constant_bytes_);
  }
  std::size_t default_kv_bytes() const override {
    return std::min(kDefaultKvBytes / world_size_, free_memory() / 4);
  }
  bool kv_grows_on_use() const override { return true; }
  void give_back(std::int32_t group, BlockId block) override {
    give_back_pages({address_of(group, block), block_bytes_[group]});
  }

  void submit(const Batch& given, std::span<const Kernel> kernels) override {
    if (given.resumes()) links_.resume(resumed_ = given);
    const Batch& batch = given.resumes() ? resumed_ : given;
    std::optional<CoreTurn> turn;  // the first rank takes it for all
    if (!membership_ || membership_->rank == 0) turn.emplace(context_.pool.size());
    if (membership_) membership_->group.meet(membership_->rank);
    times_.clear();
    mark_time();
    begin_step(batch);
    copy_blocks(batch.block_copies);
    for (const Kernel& kernel : model_part_of(*context_.plan, kernels)) {
      mark_time();
      kernel();
    }
    mark_time();
    gather_logits();
    mark_time();
    sampler_->sample();
    mark_time();
    speculate(batch, kernels);
    if (head_) mark_time();
    if (CoreTurn::is_awaited()) context_.pool.rest();
  }

  StepResult collect() override {
    StepResult result = sampler_->results();
    result.guesses = links_.guesses();
    result.guess_seconds = guess_seconds_;
    return result;
  }

  std::string kv_identity() const override {
    // The C library supplies sines and exponentials, and the kernels the rest.
    const KernelSet& kernels = context_.kernels;
    return message(describe_platform(), ", ",
                   context_.multiplies_pairs ? kernels.name : kernels.rounding, " kernels");
  }
  void read_block(std::int32_t group, BlockId block, std::span<std::byte> destination) override {
    std::copy_n(address_of(group, block), destination.size(), destination.begin());
  }
  void write_block(std::int32_t group, BlockId block, std::span<const std::byte> source) override {
    std::ranges::copy(source, address_of(group, block));
  }

  std::optional<AdapterFormat> adapter_format() const override { return cpu::adapter_format(); }

  Ceilings begin_profiling() override {
    is_profiling_ = true;
    return probe_ceilings(context_, membership_);
  }
  StepTimes step_times() const override { return times_; }

 private:
  void mark_time() {
    if (is_profiling_) times_.push_back(steady_nanoseconds());
  }

  void gather_logits() const {
    if (!collective_) return;
    const auto rows = static_cast<int>(context_.step.batch->output_rows.size());
    collective_->gather_logits(context_.memory->logits, rows, nullptr);
  }

  void speculate(const Batch& batch, std::span<const Kernel> kernels) {
    if (membership_ && !batch.links.empty()) membership_->group.meet(membership_->rank);
    links_.judge(batch, context_.step.tokens, sampler_->results().samples);
    const std::int64_t start = steady_nanoseconds();
    if (head_ && !batch.links.empty()) head_->run(sampler_->results().samples, kernels, links_);
    const auto nanoseconds = static_cast<float>(steady_nanoseconds() - start);
    guess_seconds_ = batch.guess_samples.empty() ? 0 : nanoseconds / 1e9F;
  }

  std::byte* address_of(std::int32_t group, BlockId block) const {
    const MemoryMap& memory = *context_.memory;
    std::byte* pool =
        group < std::ssize(memory.kv_pools) ? memory.kv_pools[group].data : memory.states;
    return pool + block * block_bytes_[group];
  }

  void begin_step(const Batch& batch) {
    HostStep& step = context_.step;
    step.batch = &batch;
    ++step.number;
    step.has_adapters = batch.has_adapters();
    step.tokens = batch.tokens;
    for (const ForwardedToken& forwarded : batch.forwarded_tokens) {
      step.tokens.at(forwarded.token) = sampler_->results().samples[forwarded.sample].token;
    }
    step.positions.clear();
    step.slices.clear();
    for (const SequenceSlice& slice : batch.slices) {
      for (int i = 0; i < slice.num_tokens; ++i) {
        step.positions.push_back(slice.start_position + i);
        step.slices.push_back(&slice);
      }
    }
    step.images.assign(batch.tokens.size(), nullptr);
    for (const ImageRun& run : batch.image_runs) {
      std::fill_n(step.images.begin() + run.first_token, run.num_tokens, &run);
    }
  }

  void copy_blocks(std::span<const BlockCopy> copies) {
    context_.pool.for_ranges(static_cast<int>(copies.size()), 1, [&](int begin, int end, int) {
      for (const BlockCopy& copy : copies.subspan(begin, end - begin)) {
        std::memcpy(address_of(copy.group, copy.destination), address_of(copy.group, copy.source),
                    block_bytes_[copy.group]);
      }
    });
  }

  Context context_;
  std::size_t constant_bytes_ = 0;
  int world_size_ = 1;
  std::vector<std::size_t> block_bytes_;  // for each KV group, and then of a state slot
  // These two only among several ranks.
  std::optional<Membership> membership_;
  std::unique_ptr<SharedMemoryCollective> collective_;
  std::unique_ptr<StepSampler> sampler_;
  LinkFollower links_;
  Batch resumed_;
  std::optional<HeadPasses> head_;
  float guess_seconds_ = 0;
  bool is_profiling_ = false;
  StepTimes times_;
};

}  // namespace

std::unique_ptr<Device> open_device(const ExecutorConfig& config, int rank, int world_size) {
  const int threads = config.num_threads ? *config.num_threads : usable_cores();
  if (threads < 1 || threads > kMaxThreads) {
    throw std::invalid_argument(
        message("num_threads must be from 1 to ", kMaxThreads, ", not ", threads));
  }
  std::vector<int> threads_of_ranks(world_size, std::max(threads / world_size, 1));
  for (int other = 0; threads > world_size && other < threads % world_size; ++other) {
    ++threads_of_ranks[other];
  }
  return std::make_unique<CpuDevice>(threads_of_ranks, rank);
}

Description describe() { return {choose_kernel_set().name, usable_cores()}; }

}  // namespace trtstack::cpu
