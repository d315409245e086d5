#include "tensorrt/shell.h"

#include <array>
#include <atomic>
#include <memory>
#include <utility>

namespace trtstack::tensorrt {
namespace {

namespace trt = nvinfer1;

static_assert(TRTSTACK_FIELD_FLOAT32 == static_cast<int>(trt::PluginFieldType::kFLOAT32) &&
              TRTSTACK_FIELD_INT32 == static_cast<int>(trt::PluginFieldType::kINT32) &&
              TRTSTACK_FIELD_INT64 == static_cast<int>(trt::PluginFieldType::kINT64));
static_assert(TRTSTACK_FLOAT32 == static_cast<int>(trt::DataType::kFLOAT) &&
              TRTSTACK_FLOAT16 == static_cast<int>(trt::DataType::kHALF) &&
              TRTSTACK_INT32 == static_cast<int>(trt::DataType::kINT32) &&
              TRTSTACK_BFLOAT16 == static_cast<int>(trt::DataType::kBF16));

std::atomic<trt::ILoggerFinder*> logger_finder;
thread_local std::string latest_error;

// No exception may reach TensorRT.
template <class Work>
std::int32_t status_of(const Work& work) noexcept {
  try {
    work();
    return 0;
  } catch (const std::exception& error) {
    latest_error = error.what();
    trt::ILoggerFinder* finder = logger_finder;
    trt::ILogger* logger = finder != nullptr ? finder->findLogger() : nullptr;
    if (logger != nullptr) logger->log(trt::ILogger::Severity::kERROR, error.what());
    return 1;
  }
}

void check(bool succeeded) {
  if (!succeeded) throw std::invalid_argument(trtstack_plugin_error());
}

trt::PluginField to_tensorrt(const TrtstackField& field) {
  return {field.name, field.data, static_cast<trt::PluginFieldType>(field.type), field.length};
}

struct Operation {
  const char* name;
  MakeLauncher* make_launcher;
};

class Shell final : public trt::IPluginV3,
                    public trt::IPluginV3OneCore,
                    public trt::IPluginV3OneBuild,
                    public trt::IPluginV3OneRuntime {
 public:
  // While it builds, TensorRT may time a plugin on arbitrary inputs, and our kernels trust their
  // indices. There is no tactic to choose, so only a shell of the run-time phase launches them.
  Shell(Operation operation, std::span<const TrtstackField> fields, trt::TensorRTPhase phase)
      : operation_(operation),
        phase_(phase),
        plugin_(trtstack_plugin_create(operation.name, fields.data(),
                                       static_cast<std::int32_t>(fields.size())),
                trtstack_plugin_destroy) {
    check(plugin_ != nullptr);
    for (const TrtstackField& field : own_fields()) serialized_.push_back(to_tensorrt(field));
    collection_ = {signature().num_fields, serialized_.data()};
  }

  trt::IPluginCapability* getCapabilityInterface(trt::PluginCapabilityType type) noexcept override {
    if (type == trt::PluginCapabilityType::kCORE) return static_cast<IPluginV3OneCore*>(this);
    if (type == trt::PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    return static_cast<IPluginV3OneRuntime*>(this);
  }
  IPluginV3* clone() noexcept override {
    IPluginV3* copy = nullptr;
    status_of([&] { copy = std::make_unique<Shell>(operation_, own_fields(), phase_).release(); });
    return copy;
  }
  IPluginV3* attachToContext(trt::IPluginResourceContext* /*context*/) noexcept override {
    return clone();
  }

  const char* getPluginName() const noexcept override { return operation_.name; }
  const char* getPluginVersion() const noexcept override { return TRTSTACK_PLUGIN_VERSION; }
  const char* getPluginNamespace() const noexcept override { return TRTSTACK_PLUGIN_NAMESPACE; }
  const trt::PluginFieldCollection* getFieldsToSerialize() noexcept override {
    return &collection_;
  }
  std::int32_t getNbOutputs() const noexcept override { return signature().num_outputs; }

  std::int32_t getOutputDataTypes(trt::DataType* outputs, std::int32_t num_outputs,
                                  const trt::DataType* inputs,
                                  std::int32_t num_inputs) const noexcept override {
    return status_of([&] {
      std::vector<std::int32_t> types(num_inputs);
      for (int i = 0; i < num_inputs; ++i) types[i] = static_cast<std::int32_t>(inputs[i]);
      check(trtstack_plugin_check_types(plugin_.get(), types.data(), num_inputs) == 0);
      for (int i = 0; i < num_outputs; ++i) {
        outputs[i] = static_cast<trt::DataType>(signature().outputs[i].type);
      }
    });
  }

  std::int32_t getOutputShapes(const trt::DimsExprs* inputs, std::int32_t num_inputs,
                               const trt::DimsExprs* /*shape_inputs*/,
                               std::int32_t /*num_shape_inputs*/, trt::DimsExprs* outputs,
                               std::int32_t num_outputs,
                               trt::IExprBuilder& builder) noexcept override {
    const auto shape_of = [&](int i) {
      const auto extent = [&](int axis) {
        const bool known = axis < inputs[i].nbDims && inputs[i].d[axis]->isConstant();
        return known ? inputs[i].d[axis]->getConstantValue() : kAnyRows;
      };
      return TrtstackShape{inputs[i].nbDims, extent(0), extent(1)};
    };
    if (check_shapes(num_inputs, shape_of) != 0) return 1;
    for (int i = 0; i < num_outputs; ++i) {
      const TrtstackTensor& output = signature().outputs[i];
      outputs[i] = {2, {inputs[output.rows_of].d[0], builder.constant(output.shape.width)}};
    }
    return 0;
  }

  bool supportsFormatCombination(std::int32_t position, const trt::DynamicPluginTensorDesc* tensors,
                                 std::int32_t num_inputs,
                                 std::int32_t /*num_outputs*/) noexcept override {
    if (num_inputs != signature().num_inputs) return false;
    const TrtstackTensor& expected = position < num_inputs
                                         ? signature().inputs[position]
                                         : signature().outputs[position - num_inputs];
    const trt::PluginTensorDesc& given = tensors[position].desc;
    return given.format == trt::TensorFormat::kLINEAR &&
           given.type == static_cast<trt::DataType>(expected.type);
  }

  // getOutputShapes() has checked all that is known at this point.
  std::int32_t configurePlugin(const trt::DynamicPluginTensorDesc* /*inputs*/,
                               std::int32_t /*num_inputs*/,
                               const trt::DynamicPluginTensorDesc* /*outputs*/,
                               std::int32_t /*num_outputs*/) noexcept override {
    return 0;
  }

  std::size_t getWorkspaceSize(const trt::DynamicPluginTensorDesc* /*inputs*/,
                               std::int32_t /*num_inputs*/,
                               const trt::DynamicPluginTensorDesc* /*outputs*/,
                               std::int32_t /*num_outputs*/) const noexcept override {
    return signature().workspace_bytes;
  }

  std::int32_t onShapeChange(const trt::PluginTensorDesc* inputs, std::int32_t num_inputs,
                             const trt::PluginTensorDesc* /*outputs*/,
                             std::int32_t /*num_outputs*/) noexcept override {
    return check_shapes(num_inputs, [&](int i) {
      return TrtstackShape{inputs[i].dims.nbDims, inputs[i].dims.d[0], inputs[i].dims.d[1]};
    });
  }

  std::int32_t enqueue(const trt::PluginTensorDesc* descriptions,
                       const trt::PluginTensorDesc* /*output_descriptions*/,
                       const void* const* inputs, void* const* outputs, void* workspace,
                       cudaStream_t stream) noexcept override {
    if (phase_ == trt::TensorRTPhase::kBUILD) return 0;
    return status_of([&] {
      if (!launcher_) launcher_ = operation_.make_launcher(Fields(own_fields()));
      launcher_({descriptions, inputs, outputs, workspace, signature().workspace_bytes, stream});
    });
  }

 private:
  const TrtstackSignature& signature() const { return *trtstack_plugin_signature(plugin_.get()); }
  std::span<const TrtstackField> own_fields() const {
    return {signature().fields, static_cast<std::size_t>(signature().num_fields)};
  }

  template <class ShapeOf>
  std::int32_t check_shapes(std::int32_t count, const ShapeOf& shape_of) const {
    return status_of([&] {
      std::vector<TrtstackShape> shapes(count);
      for (int i = 0; i < count; ++i) shapes[i] = shape_of(i);
      check(trtstack_plugin_check_shapes(plugin_.get(), shapes.data(), count) == 0);
    });
  }

  Operation operation_;
  trt::TensorRTPhase phase_;
  std::unique_ptr<TrtstackPlugin, void (*)(TrtstackPlugin*)> plugin_;
  std::vector<trt::PluginField> serialized_;
  trt::PluginFieldCollection collection_;
  Launcher launcher_;
};

class Creator final : public trt::IPluginCreatorV3One {
 public:
  Creator(const Contract& contract, MakeLauncher* make_launcher)
      : operation_{contract.operation, make_launcher} {
    for (const TrtstackField& field : contract.fields) declared_.push_back(to_tensorrt(field));
    collection_ = {static_cast<std::int32_t>(declared_.size()), declared_.data()};
  }

  trt::IPluginV3* createPlugin(const char* /*layer_name*/, const trt::PluginFieldCollection* given,
                               trt::TensorRTPhase phase) noexcept override {
    trt::IPluginV3* shell = nullptr;
    status_of([&] {
      std::vector<TrtstackField> fields;
      for (const trt::PluginField& field : std::span(given->fields, given->nbFields)) {
        fields.push_back(
            {field.name, field.data, static_cast<std::int32_t>(field.type), field.length});
      }
      shell = std::make_unique<Shell>(operation_, fields, phase).release();
    });
    return shell;
  }

  const trt::PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  const char* getPluginName() const noexcept override { return operation_.name; }
  const char* getPluginVersion() const noexcept override { return TRTSTACK_PLUGIN_VERSION; }
  const char* getPluginNamespace() const noexcept override { return TRTSTACK_PLUGIN_NAMESPACE; }

 private:
  Operation operation_;
  std::vector<trt::PluginField> declared_;
  trt::PluginFieldCollection collection_;
};

}  // namespace

std::span<trt::IPluginCreatorInterface* const> creators() {
  static Creator attention(kPagedAttentionContract, paged_attention_launcher);
  static Creator rope_table(kRopeTableContract, rope_table_launcher);
  static Creator gemm(kWeightOnlyGemmContract, weight_only_gemm_launcher);
  static Creator embedding(kEmbeddingContract, embedding_launcher);
  static Creator qk_norm(kQkNormContract, qk_norm_launcher);
  static Creator experts(kExpertsContract, experts_launcher);
  static Creator all_reduce(kAllReduceContract, all_reduce_launcher);
  static const auto kAll = std::to_array<trt::IPluginCreatorInterface*>(
      {&attention, &rope_table, &gemm, &embedding, &qk_norm, &experts, &all_reduce});
  return kAll;
}

std::string take_plugin_error() { return std::exchange(latest_error, {}); }

// What IPluginRegistry::loadLibrary() looks for.
extern "C" TRTSTACK_API trt::IPluginCreatorInterface* const* getCreators(std::int32_t& count) {
  count = static_cast<std::int32_t>(creators().size());
  return creators().data();
}

extern "C" TRTSTACK_API void setLoggerFinder(trt::ILoggerFinder* finder) { logger_finder = finder; }

}  // namespace trtstack::tensorrt
