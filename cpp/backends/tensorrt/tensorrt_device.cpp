// The tensorrt target's Device: its one kernel enqueues a TensorRT engine.
#include <map>
#include <optional>
#include <stdexcept>

#include "backends/cuda/attention_config.h"
#include "backends/cuda/gpu_device.h"
#include "backends/gpu_backend.h"
#include "backends/tensorrt/bindings.h"
#include "backends/tensorrt/library.h"
#include "support/message.h"

namespace trtstack::tensorrt {
namespace {

void check_limit(std::string_view name, std::int32_t asked, std::int32_t built) {
  if (asked <= built) return;
  throw std::invalid_argument(message(name, " is ", asked, ", but this engine was built for ",
                                      built, ", and a tensorrt engine's limits can only be ",
                                      "lowered. Rebuild it with `--", name, " ", asked, "`."));
}

// The plugins were set up for the engine's own limits, and the work lists must be planned alike.
cuda::AttentionConfig plugins_attention(const KvGroup& group, const TensorRtEngine& built,
                                        const StepLimits& limits) {
  check_limit("max_batch_size", limits.max_slices, built.max_batch_size);
  check_limit("max_num_tokens", limits.max_tokens, built.max_num_tokens);
  check_limit("max_seq_len", limits.max_seq_len, built.max_seq_len);
  const bool bfloat16 = built.dtype == DataType::kBFloat16;
  return cuda::attention_config(group, built.num_heads,
                                bfloat16 ? cuda::HalfType::kBFloat16 : cuda::HalfType::kFloat16,
                                {.max_slices = built.max_batch_size,
                                 .max_tokens = built.max_num_tokens,
                                 .max_seq_len = built.max_seq_len,
                                 .tokens_per_block = limits.tokens_per_block});
}

class TensorRtDevice final : public cuda::GpuDevice {
 public:
  explicit TensorRtDevice(const ExecutorConfig& config)
      : GpuDevice("tensorrt", config, Capture::kRehearsed) {}
  ~TensorRtDevice() override {
    drain();
    contexts_.clear();  // they may be compiling kernels in the background
    if (factory_) factory_->save_kernels();
  }

  // They are the serialized engine, which TensorRT reads from the host.
  const std::byte* load_constants(std::span<const std::byte> constants) override {
    return constants.data();
  }

  std::vector<Kernel> bind(const Plan& plan, const StepLimits& limits,
                           const MemoryMap& memory) override {
    if (!plan.tensorrt) throw std::logic_error("the plan holds no TensorRT engine");
    for (const KvGroup& group : plan.kv_groups) {
      attention_.emplace_back(plugins_attention(group, *plan.tensorrt, limits));
    }
    load(*plan.tensorrt, memory);
    check_logits(plan);
    bindings_.emplace(plan, limits, memory, attention_, allocator(), step().stream);
    set_up_steps(plan, limits, memory, attention_);
    context_for(kUncaptured);  // now, so that what it takes is not given to the KV cache
    return {[this, &bindings = *bindings_] { enqueue(bindings.of(step())); }};
  }

  void warm_up(std::span<const Kernel> kernels) override {
    GpuDevice::warm_up(kernels);
    factory_->save_kernels();  // now, since a server is more often killed than closed
  }

  Ceilings begin_profiling() override {
    throw std::invalid_argument(
        "a tensorrt engine is one operation to trtstack, so it has no profile: run it under Nsight "
        "Systems (`nsys profile`), or profile an engine built with `--target cuda`");
  }

 private:
  static constexpr int kUncaptured = 0;

  void load(const TensorRtEngine& built, const MemoryMap& memory) {
    runtime_ = make_runtime_for(built);
    engine_.reset(
        runtime_->deserializeCudaEngine(memory.address(built.serialized), built.serialized.size));
    check(engine_ != nullptr, "loading the engine");
    factory_ = std::make_unique<ContextFactory>(*engine_, built);
    activation_bytes_ = engine_->getDeviceMemorySizeV2();
    activations_ = allocate(activation_bytes_, "activations (build with a lower max_num_tokens)");
  }

  // TensorRT checks the inputs' shapes, but trusts an output's buffer.
  void check_logits(const Plan& plan) const {
    const nvinfer1::Dims shape = engine_->getTensorShape(plan.outputs.logits.c_str());
    if (shape.nbDims == 2 && shape.d[1] == plan.logits_width) return;
    throw std::runtime_error("the engine is damaged: its logits are not as wide as its plan says");
  }

  // A graph holds on to its context's state, so each bucket has a context of its own.
  Context& context_for(int bucket) {
    const std::span activations(activations_.get(), activation_bytes_);
    const Use use = bucket == kUncaptured ? Use::kAnyStep : Use::kOneGraph;
    return contexts_.try_emplace(bucket, *factory_, use, activations).first->second;
  }

  void enqueue(std::span<const Binding> bindings) {
    const bool decodes_only = step().groups.front().attention.num_prefill_items == 0;
    context_for(step().padded ? step().num_tokens : kUncaptured)
        .enqueue(decodes_only ? Profile::kDecode : Profile::kPrefill, bindings, step().stream);
  }

  // Each member may refer to those above it.
  std::vector<cuda::PagedAttention> attention_;  // of each KV group
  std::unique_ptr<nvinfer1::IRuntime> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;
  std::unique_ptr<ContextFactory> factory_;
  std::size_t activation_bytes_ = 0;
  DeviceBuffer activations_;
  std::optional<Bindings> bindings_;
  std::map<int, Context> contexts_;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] OpenDevice trtstack_open_device;

void trtstack_open_device(const ExecutorConfig& config, std::unique_ptr<Device>& device) {
  device = std::make_unique<TensorRtDevice>(config);
}

}  // namespace trtstack::tensorrt
