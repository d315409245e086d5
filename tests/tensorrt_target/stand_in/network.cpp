#include "network.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <nlohmann/json.hpp>

#include "backends/cuda/handles.h"
#include "common/check.h"
#include "support/arithmetic.h"

namespace trtstack::stand_in {
namespace {

using Json = nlohmann::json;

// Takes a plugin through its life: parsed with ONNX's types, serialized, and made again from that.
std::unique_ptr<trt::IPluginV3> deserialized_plugin(const Json& node,
                                                    trt::IPluginRegistry& registry,
                                                    std::size_t& workspace_bytes) {
  const auto text = [&](const char* key) {
    return node[key].get_ref<const std::string&>().c_str();
  };
  auto* creator = static_cast<trt::IPluginCreatorV3One*>(
      registry.getCreator(text("op"), text("plugin_version"), text("plugin_namespace")));
  require(creator != nullptr, "no plugin ", text("op"), " of version ", text("plugin_version"));

  std::deque<std::int64_t> integers;
  std::deque<float> numbers;
  std::vector<trt::PluginField> fields;
  for (const auto& [name, value] : node["integers"].get_ref<const Json::object_t&>()) {
    fields.emplace_back(name.c_str(), &integers.emplace_back(value.get<std::int64_t>()),
                        trt::PluginFieldType::kINT64, 1);
  }
  for (const auto& [name, value] : node["numbers"].get_ref<const Json::object_t&>()) {
    fields.emplace_back(name.c_str(), &numbers.emplace_back(value.get<float>()),
                        trt::PluginFieldType::kFLOAT32, 1);
  }
  const trt::PluginFieldCollection parsed{static_cast<std::int32_t>(fields.size()), fields.data()};
  const std::unique_ptr<trt::IPluginV3> built(
      creator->createPlugin("layer", &parsed, trt::TensorRTPhase::kBUILD));
  require(built != nullptr, "a plugin could not be created");
  const auto& build = capability<trt::IPluginV3OneBuild>(*built, trt::PluginCapabilityType::kBUILD);
  workspace_bytes = std::max(workspace_bytes, build.getWorkspaceSize(nullptr, 0, nullptr, 0));
  auto& runtime = capability<trt::IPluginV3OneRuntime>(*built, trt::PluginCapabilityType::kRUNTIME);
  return std::unique_ptr<trt::IPluginV3>(
      creator->createPlugin("layer", runtime.getFieldsToSerialize(), trt::TensorRTPhase::kRUNTIME));
}

std::shared_ptr<std::byte> upload(std::span<const std::byte> bytes) {
  void* data = nullptr;
  cuda::check(cudaMalloc(&data, bytes.size()), "allocating the weights");
  const cuda::Stream stream = cuda::make_stream();  // the emulator's default one is card 0's
  cuda::check(
      cudaMemcpyAsync(data, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream.get()),
      "uploading");
  cuda::check(cudaStreamSynchronize(stream.get()), "uploading");
  return {static_cast<std::byte*>(data), cudaFree};
}

}  // namespace

// The bytes are JSON, a zero, and the constants.
Network::Network(std::span<const std::byte> serialized, trt::IPluginRegistry& registry) {
  const std::string_view text(reinterpret_cast<const char*>(serialized.data()));
  const Json json = Json::parse(text);
  constants = upload(serialized.subspan(text.size() + 1));
  profiles = json["profiles"].get<std::vector<Profile>>();
  allocates_as_it_runs = json.value("allocates_as_it_runs", false);

  for (const auto& [name, stored] : json["values"].items()) {
    Value value{stored["kind"], stored["type"],  stored["rank"],  stored["dimension"],
                stored["rows"], stored["width"], stored["offset"]};
    if (value.kind == Value::Kind::kActivation) {
      std::int64_t most_rows = 0;
      for (const Profile& profile : profiles) {
        most_rows = std::max(most_rows, profile.at(value.dimension).back());
      }
      value.offset = workspace_offset;
      workspace_offset +=
          round_up(Tensor{value.type, most_rows, value.width}.bytes(), kTensorAlignment);
    }
    values.emplace(name, std::move(value));
  }

  std::size_t workspace_bytes = 0;
  for (const Json& node : json["nodes"]) {
    nodes.push_back({node["op"], node["inputs"], node["outputs"], node["integers"]});
    if (node.contains("plugin_version")) {
      nodes.back().plugin = deserialized_plugin(node, registry, workspace_bytes);
    }
  }
  device_memory_bytes = workspace_offset + workspace_bytes;
}

}  // namespace trtstack::stand_in
