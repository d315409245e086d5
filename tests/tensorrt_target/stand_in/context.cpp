#include "common/check.h"
#include "cuda/emulator/api.h"
#include "cuda/emulator/error.h"
#include "cuda/emulator/stream.h"
#include "network.h"
#include "unimplemented.h"

namespace trtstack::stand_in {
namespace {

trt::IPluginV3OneRuntime& runtime_of(trt::IPluginV3& plugin) {
  return capability<trt::IPluginV3OneRuntime>(plugin, trt::PluginCapabilityType::kRUNTIME);
}

void on_device(const char* what, const std::function<void()>& body) {
  cuda::check(emulator::api_call(body), what);
}

class Context final : public trt::IExecutionContext, trt::UnimplementedVExecutionContext {
 public:
  Context(const Network& network, trt::ILogger& logger, Specialize specialize)
      : network_(network), logger_(logger), specialize_(std::move(specialize)) {
    mImpl = this;
    for (const Node& node : network.nodes) {
      if (node.plugin) plugins_[&node].reset(runtime_of(*node.plugin).attachToContext(nullptr));
    }
  }
  ~Context() override { ++*version_; }

  void setDeviceMemoryV2(void* memory, std::int64_t size) noexcept override {
    ++*version_;
    memory_ = {static_cast<std::byte*>(memory), static_cast<std::size_t>(size)};
  }

  bool setOptimizationProfileAsync(std::int32_t index, cudaStream_t stream) noexcept override {
    return change([&] {
      require(index >= 0 && index < std::ssize(network_.profiles), "there is no profile ", index);
      profile_ = index;
      profile_stream_ = stream;
      input_rows_.clear();
    });
  }

  bool setInputShape(const char* name, const trt::Dims& dims) noexcept override {
    return change([&] {
      const Value& input = named(name);
      require(input.kind == Value::Kind::kInput, name, " is not an input");
      require(dims.nbDims == input.rank && (input.rank == 1 || dims.d[1] == input.width), name,
              " disagrees with the network's dimensions");
      const auto [least, usual, most] = network_.profiles[profile_].at(input.dimension);
      require(dims.d[0] >= least && dims.d[0] <= most, name, " has ", dims.d[0],
              " rows, outside profile ", profile_);
      input_rows_[name] = dims.d[0];
    });
  }

  bool setTensorAddress(const char* name, void* data) noexcept override {
    return change([&] {
      named(name);
      require(reinterpret_cast<std::uintptr_t>(data) % kTensorAlignment == 0, name,
              " is not aligned");
      addresses_[name] = static_cast<std::byte*>(data);
    });
  }

  bool enqueueV3(cudaStream_t stream) noexcept override {
    return succeeds(logger_, [&] {
      require(stream != nullptr, "the default stream would synchronize the device");
      require(profile_stream_ == nullptr || profile_stream_ == stream,
              "the profile was set on another stream");
      if (*version_ != updated_version_) update_resources();
      guard_capture(stream);
      for (const Node& node : network_.nodes) enqueue(node, stream);
    });
  }

#ifdef TRT_MAJOR_RTX
  bool isStreamCapturable(cudaStream_t /*stream*/) const noexcept override {
    return !network_.allocates_as_it_runs;
  }
#endif

 private:
  template <class Work>
  bool change(const Work& work) {
    ++*version_;
    return succeeds(logger_, work);
  }

  const Value& named(const std::string& name) const {
    const auto found = network_.values.find(name);
    require(found != network_.values.end() && found->second.kind <= Value::Kind::kOutput,
            "the engine has no tensor ", name);
    return found->second;
  }

  void update_resources() {
    on_device("updating resources", [] { emulator::forbid_during_capture("a first enqueue"); });
    require(memory_.size() >= network_.device_memory_bytes, "the context has too little memory");
    resolve_dimensions();
    for (const auto& [name, value] : network_.values) {
      if (value.kind > Value::Kind::kOutput) continue;
      require(addresses_[name] != nullptr, name, " has no address");
      const Tensor bound = tensor(name);
      on_device("checking a binding",
                [&] { emulator::require_device_memory(bound.data, bound.bytes()); });
    }
    for (const auto& [node, plugin] : plugins_) {
      const auto in = describe(node->inputs);
      const auto out = describe(node->outputs);
      require(runtime_of(*plugin).onShapeChange(in.data(), std::ssize(in), out.data(),
                                                std::ssize(out)) == 0,
              node->op, " refused its shapes");
    }
    updated_version_ = *version_;
  }

  void resolve_dimensions() {
    dimensions_.clear();
    for (const auto& [name, value] : network_.values) {
      if (value.kind != Value::Kind::kInput) continue;
      require(input_rows_.contains(name), name, " has no shape");
      const std::int64_t rows = input_rows_.at(name);
      require(dimensions_.emplace(value.dimension, rows).first->second == rows,
              "the inputs disagree about ", value.dimension);
    }
    dimensions_["twice_tokens"] = 2 * dimensions_.at("tokens");
  }

  // A graph is valid only while its context stays as it was during the capture.
  void guard_capture(cudaStream_t stream) const {
    bool capturing = false;
    on_device("finding a stream",
              [&] { capturing = emulator::find_stream(stream)->capture.has_value(); });
    if (specialize_) specialize_(dimensions_.at("tokens"), capturing);
    if (!capturing) return;
    require(!network_.allocates_as_it_runs, "an allocation cannot be captured");
    const auto check_unchanged = [version = version_, captured = *version_] {
      if (*version == captured) return;
      throw emulator::Error(cudaErrorLaunchFailure, "a graph's context has changed");
    };
    cuda::check(emulator::enqueue(stream, check_unchanged), "capturing");
  }

  Tensor tensor(const std::string& name) const {
    const Value& value = network_.values.at(name);
    const std::int64_t rows =
        value.dimension.empty() ? value.rows : dimensions_.at(value.dimension);
    std::byte* data = value.kind == Value::Kind::kConstant     ? network_.constants.get()
                      : value.kind == Value::Kind::kActivation ? memory_.data()
                                                               : addresses_.at(name);
    return {value.type, rows, value.width, data + value.offset};
  }

  std::vector<trt::PluginTensorDesc> describe(const std::vector<std::string>& names) const {
    std::vector<trt::PluginTensorDesc> descriptions;
    for (const std::string& name : names) {
      const auto [type, rows, width, data] = tensor(name);
      const trt::Dims dims{network_.values.at(name).rank, {rows, width}};
      descriptions.push_back({dims, type, trt::TensorFormat::kLINEAR, 1});
    }
    return descriptions;
  }

  std::vector<void*> addresses(const std::vector<std::string>& names) const {
    std::vector<void*> found;
    for (const std::string& name : names) found.push_back(tensor(name).data);
    return found;
  }

  void enqueue(const Node& node, cudaStream_t stream) const {
    if (node.plugin) {
      const int status = runtime_of(*plugins_.at(&node))
                             .enqueue(describe(node.inputs).data(), describe(node.outputs).data(),
                                      addresses(node.inputs).data(), addresses(node.outputs).data(),
                                      memory_.data() + network_.workspace_offset, stream);
      require(status == 0, node.op, " failed");
      return;
    }
    std::vector<Tensor> inputs;
    for (const std::string& name : node.inputs) inputs.push_back(tensor(name));
    const Tensor output = tensor(node.outputs.front());
    cuda::check(emulator::enqueue(stream, [=, &node] { run_layer(node, inputs, output); }),
                "queueing a layer");
  }

  const Network& network_;
  trt::ILogger& logger_;
  Specialize specialize_;
  std::map<const Node*, std::unique_ptr<trt::IPluginV3>> plugins_;
  std::span<std::byte> memory_;
  std::int32_t profile_ = 0;
  cudaStream_t profile_stream_ = nullptr;
  std::map<std::string, std::int64_t> input_rows_;
  std::map<std::string, std::byte*> addresses_;
  std::map<std::string, std::int64_t> dimensions_;
  std::shared_ptr<int> version_ = std::make_shared<int>(1);  // counts the changes
  int updated_version_ = 0;
};

}  // namespace

trt::IExecutionContext* make_context(const Network& network, trt::ILogger& logger,
                                     Specialize specialize) {
  return new Context(network, logger, std::move(specialize));
}

}  // namespace trtstack::stand_in
