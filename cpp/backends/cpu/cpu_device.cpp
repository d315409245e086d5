#include "backends/cpu/cpu_device.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <variant>

#include "backends/cpu/operations.h"
#include "backends/cpu/sampler.h"
#include "backends/cpu/system_limits.h"
#include "runtime/message.h"

namespace trtstack::cpu {
namespace {

constexpr std::size_t kDefaultKvBytes = std::size_t{1} << 30U;
constexpr int kMaxThreads = 1024;

void require_float32(const Operation& operation) {
  const Operands operands = operands_of(operation);
  for (const auto& values : {operands.inputs, operands.outputs}) {
    for (const Value& value : values) {
      if (value.dtype == DataType::kFloat32) continue;
      throw std::runtime_error(message("the cpu back end computes in float32, but operation '",
                                       operation.name, "' has a value of ", name_of(value.dtype)));
    }
  }
}

struct Binder {
  const Plan& plan;
  Context& context;

  Kernel operator()(const EmbeddingOp& op) const { return bind_embedding(op, context); }
  Kernel operator()(const NormOp& op) const { return bind_norm(op, context); }
  Kernel operator()(const LinearOp& op) const { return bind_linear(op, context); }
  Kernel operator()(const AttentionOp& op) const {
    return bind_attention(op, plan.kv_groups.at(op.kv_group), context);
  }
  Kernel operator()(const SelectRowsOp& op) const { return bind_select_rows(op, context); }
  Kernel operator()(const ExpertsOp& /*op*/) const { throw std::runtime_error("TODO(cpu)"); }
  Kernel operator()(const AllReduceOp& /*op*/) const { throw std::runtime_error("TODO(ranks)"); }
};

class CpuDevice final : public Device {
 public:
  CpuDevice(const KernelSet& kernels, int num_threads) : context_(kernels, num_threads) {}

  std::int32_t max_steps_in_flight() const override { return 1; }
  MemoryUsage memory_usage() const override {
    return {.cpu = constant_bytes_ + context_.host_memory.bytes_reserved()};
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
    context_.memory = &memory;
    context_.limits = limits;
    vocab_size_ = plan.vocab_size;
    logits_width_ = plan.logits_width;
    for (const KvGroup& group : plan.kv_groups) {
      block_bytes_.push_back(group.bytes_per_token() * limits.tokens_per_block);
    }
    for (int worker = 0; worker < context_.pool.size(); ++worker) {
      samplers_.emplace_back(context_.kernels, plan.vocab_size, context_.host_memory);
    }
    std::vector<Kernel> kernels;
    kernels.reserve(plan.operations.size());
    for (const Operation& operation : plan.operations) {
      require_float32(operation);
      kernels.push_back(std::visit(Binder{plan, context_}, operation.op));
    }
    return kernels;
  }

  // The system counts the weights' pages as available, but every step reads them.
  std::size_t free_memory() const override {
    const std::size_t available = available_memory();
    return available - std::min(available, constant_bytes_);
  }
  std::size_t default_kv_bytes() const override {
    return std::min(kDefaultKvBytes, free_memory() / 4);
  }

  void submit(const Batch& batch, std::span<const Kernel> kernels) override {
    begin_step(batch);
    copy_blocks(batch.block_copies);
    for (const Kernel& kernel : kernels) kernel();
    sample(batch);
    returned_logits_.clear();
    for (const std::int32_t output : batch.returned_logits) {
      returned_logits_.insert(returned_logits_.end(), logits_of(output),
                              logits_of(output) + vocab_size_);
    }
  }

  StepResult collect() override { return {samples_, alternatives_, returned_logits_}; }

 private:
  const float* logits_of(std::ptrdiff_t output) const {
    return context_.memory->logits + output * logits_width_;
  }

  void begin_step(const Batch& batch) {
    Step& step = context_.step;
    step.batch = &batch;
    step.tokens = batch.tokens;
    for (const ForwardedToken& forwarded : batch.forwarded_tokens) {
      step.tokens.at(forwarded.token) = samples_.at(forwarded.sample).token;
    }
    step.positions.clear();
    step.first_blocks.clear();
    for (const SequenceSlice& slice : batch.slices) {
      for (int i = 0; i < slice.num_tokens; ++i) {
        step.positions.push_back(slice.start_position + i);
        step.first_blocks.push_back(slice.first_block);
      }
    }
  }

  void copy_blocks(std::span<const BlockCopy> copies) {
    context_.pool.for_ranges(static_cast<int>(copies.size()), 1, [&](int begin, int end, int) {
      for (const BlockCopy& copy : copies.subspan(begin, end - begin)) {
        std::byte* pool = context_.memory->kv_pools[copy.group].data;
        const std::size_t bytes = block_bytes_[copy.group];
        std::memcpy(pool + copy.destination * bytes, pool + copy.source * bytes, bytes);
      }
    });
  }

  void sample(const Batch& batch) {
    first_alternatives_.clear();
    std::size_t num_alternatives = 0;
    for (const SampleSpec& spec : batch.samples) {
      first_alternatives_.push_back(num_alternatives);
      num_alternatives += spec.num_alternatives;
    }
    alternatives_.resize(num_alternatives);
    samples_.resize(batch.samples.size());
    const auto count = static_cast<int>(samples_.size());
    context_.pool.for_ranges(count, 1, [&](int begin, int end, int worker) {
      for (int i = begin; i < end; ++i) {
        const SampleSpec& spec = batch.samples[i];
        samples_[i] = samplers_[worker].sample(
            logits_of(spec.output), spec, batch,
            context_.step.tokens[batch.output_rows[spec.output]],
            std::span(alternatives_).subspan(first_alternatives_[i], spec.num_alternatives));
      }
    });
  }

  Context context_;
  std::size_t constant_bytes_ = 0;
  int vocab_size_ = 0;
  int logits_width_ = 0;
  std::vector<std::size_t> block_bytes_;  // for each KV group
  std::vector<Sampler> samplers_;         // for each worker

  // The last step's results.
  std::vector<SampledToken> samples_;
  std::vector<std::size_t> first_alternatives_;  // for each sample
  std::vector<Alternative> alternatives_;
  std::vector<float> returned_logits_;
};

}  // namespace

std::unique_ptr<Device> open_device(const ExecutorConfig& config) {
  const int threads = config.num_threads ? *config.num_threads : usable_cores();
  if (threads < 1 || threads > kMaxThreads) {
    throw std::invalid_argument(
        message("num_threads must be from 1 to ", kMaxThreads, ", not ", threads));
  }
  return std::make_unique<CpuDevice>(choose_kernel_set(), threads);
}

Description describe() { return {choose_kernel_set().name, usable_cores()}; }

}  // namespace trtstack::cpu
