// plugin_round_trip TENSORRT_LIBRARY PLUGIN_LIBRARY OPERATION NAME=VALUE...
//
// Has a real TensorRT load our library, makes a plugin from its registry, makes another from the
// first one's serialized fields, and prints the second's. Python cannot reach a C++ plugin's.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tensorrt/c_api.h"

namespace {

using namespace nvinfer1;

template <class T>
T* found(T* pointer, const char* what) {
  if (pointer != nullptr) return pointer;
  std::fprintf(stderr, "there is no %s\n", what);
  std::exit(1);
}

const PluginFieldCollection* serialized_fields(IPluginV3& plugin) {
  auto* runtime = plugin.getCapabilityInterface(PluginCapabilityType::kRUNTIME);
  return static_cast<IPluginV3OneRuntime*>(runtime)->getFieldsToSerialize();
}

struct ParsedField {
  std::string name;
  std::int32_t integer;
  float number;
};

}  // namespace

int main(int count, char** arguments) {
  void* tensorrt = found(dlopen(arguments[1], RTLD_NOW), "TensorRT");
  IPluginRegistry* registry = reinterpret_cast<decltype(&getPluginRegistry)>(
      found(dlsym(tensorrt, "getPluginRegistry"), "registry"))();
  found(registry->loadLibrary(arguments[2]), "plugin library");
  auto* creator = static_cast<IPluginCreatorV3One*>(
      found(registry->getCreator(arguments[3], TRTSTACK_PLUGIN_VERSION, TRTSTACK_PLUGIN_NAMESPACE),
            "creator"));

  std::deque<ParsedField> parsed;
  std::vector<PluginField> fields;
  for (const std::string argument : std::span(arguments + 4, arguments + count)) {
    const std::string value = argument.substr(argument.find('=') + 1);
    const ParsedField& field = parsed.emplace_back(
        ParsedField{argument.substr(0, argument.find('=')), std::stoi(value), std::stof(value)});
    if (value.find('.') == std::string::npos) {
      fields.emplace_back(field.name.c_str(), &field.integer, PluginFieldType::kINT32, 1);
    } else {
      fields.emplace_back(field.name.c_str(), &field.number, PluginFieldType::kFLOAT32, 1);
    }
  }
  const PluginFieldCollection given{static_cast<std::int32_t>(fields.size()), fields.data()};
  std::unique_ptr<IPluginV3> plugin(
      found(creator->createPlugin("layer", &given, TensorRTPhase::kBUILD), "plugin"));
  plugin.reset(found(plugin->clone(), "clone"));
  plugin.reset(found(
      creator->createPlugin("layer", serialized_fields(*plugin), TensorRTPhase::kRUNTIME), "copy"));

  const PluginFieldCollection* result = serialized_fields(*plugin);
  for (const PluginField& field : std::span(result->fields, result->nbFields)) {
    if (field.type == PluginFieldType::kINT32) {
      std::printf("%s=%d\n", field.name, *static_cast<const std::int32_t*>(field.data));
    } else {
      std::printf("%s=%f\n", field.name, *static_cast<const float*>(field.data));
    }
  }
}
