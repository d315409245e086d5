#include "tensorrt/c_api.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <string>
#include <utility>

#include "tensorrt/contract.h"

using namespace trtstack::tensorrt;

// It points into itself, and so is never copied.
struct TrtstackPlugin {
  const char* operation = nullptr;
  std::vector<std::int32_t> values;  // the bits of each field
  std::vector<TrtstackField> fields;
  Tensors tensors;
  TrtstackSignature signature{};
};

namespace {

const Contract* const kContracts[] = {
    &kPagedAttentionContract, &kRopeTableContract, &kWeightOnlyGemmContract, &kEmbeddingContract,
    &kQkNormContract,         &kExpertsContract,   &kAllReduceContract};

thread_local std::string latest_error;

template <class Work>
std::int32_t status_of(const char* operation, const Work& work) {
  try {
    work();
    return 0;
  } catch (const std::exception& error) {
    latest_error = trtstack::message(operation, ": ", error.what());
    return 1;
  }
}

const Contract* find_contract(std::string_view operation) {
  const auto* found = std::ranges::find(kContracts, operation, &Contract::operation);
  return found == std::end(kContracts) ? nullptr : *found;
}

const TrtstackField* find_field(std::span<const TrtstackField> fields, std::string_view name) {
  const auto found = std::ranges::find(fields, name, &TrtstackField::name);
  return found == fields.end() ? nullptr : &*found;
}

template <class T>
T read(const TrtstackField& field) {
  T value;
  std::memcpy(&value, field.data, sizeof value);
  return value;
}

// ONNX has only 64-bit integers, and its parser may pass them on as they are.
std::int32_t bits_of(const TrtstackField& declared, const TrtstackField* given) {
  const char* name = declared.name;
  require(given != nullptr && given->data != nullptr, "the field '", name, "' is missing");
  require(given->length == 1, "'", name, "' must be one number, not ", given->length);
  if (declared.type == TRTSTACK_FIELD_FLOAT32) {
    require(given->type == declared.type && std::isfinite(read<float>(*given)), "'", name,
            "' must be a finite float32");
    return read<std::int32_t>(*given);
  }
  if (given->type == TRTSTACK_FIELD_INT32) return read<std::int32_t>(*given);
  require(given->type == TRTSTACK_FIELD_INT64 &&
              std::in_range<std::int32_t>(read<std::int64_t>(*given)),
          "'", name, "' must be a 32-bit integer");
  return static_cast<std::int32_t>(read<std::int64_t>(*given));
}

std::unique_ptr<TrtstackPlugin> make_plugin(const Contract& contract,
                                            std::span<const TrtstackField> given) {
  for (const TrtstackField& field : given) {
    require(find_field(contract.fields, field.name) != nullptr, "it has no field '", field.name,
            "'");
  }
  auto plugin = std::make_unique<TrtstackPlugin>();
  auto& [operation, values, fields, tensors, signature] = *plugin;
  operation = contract.operation;
  values.reserve(contract.fields.size());
  for (const TrtstackField& declared : contract.fields) {
    const TrtstackField* field = find_field(given, declared.name);
    const bool is_optional = values.size() >= contract.fields.size() - contract.num_optional_fields;
    const bool is_left_out = field == nullptr || field->data == nullptr;
    values.push_back(is_optional && is_left_out ? 0 : bits_of(declared, field));
    fields.push_back({declared.name, &values.back(), declared.type, 1});
  }
  tensors = contract.describe(Fields(fields));
  const auto count = [](const auto& items) { return static_cast<std::int32_t>(items.size()); };
  signature = {.fields = fields.data(),
               .num_fields = count(fields),
               .inputs = tensors.inputs.data(),
               .num_inputs = count(tensors.inputs),
               .outputs = tensors.outputs.data(),
               .num_outputs = count(tensors.outputs),
               .workspace_bytes = tensors.workspace_bytes};
  return plugin;
}

template <class Check>
std::int32_t check_inputs(const TrtstackPlugin& plugin, std::int32_t count, const Check& check) {
  return status_of(plugin.operation, [&] {
    const std::int32_t expected = plugin.signature.num_inputs;
    require(count == expected, "it takes ", expected, " inputs, not ", count);
    for (std::int32_t i = 0; i < count; ++i) check(i, plugin.tensors.inputs[i]);
  });
}

const char* type_name(std::int32_t type) {
  if (type == TRTSTACK_INT32) return "int32";
  if (type == TRTSTACK_FLOAT32) return "float32";
  return type == TRTSTACK_FLOAT16 ? "float16" : "bfloat16";
}

}  // namespace

const char* trtstack_plugin_version() { return TRTSTACK_PLUGIN_VERSION; }

const char* trtstack_plugin_operation(std::int32_t index) {
  return index >= 0 && index < std::ssize(kContracts) ? kContracts[index]->operation : nullptr;
}

const TrtstackField* trtstack_plugin_declared_field(const char* operation, std::int32_t index) {
  const Contract* contract = find_contract(operation);
  if (contract == nullptr || index < 0 || index >= std::ssize(contract->fields)) return nullptr;
  return &contract->fields[index];
}

TrtstackPlugin* trtstack_plugin_create(const char* operation, const TrtstackField* fields,
                                       std::int32_t count) {
  std::unique_ptr<TrtstackPlugin> plugin;
  status_of(operation, [&] {
    const Contract* contract = find_contract(operation);
    require(contract != nullptr, "there is no such plugin");
    plugin = make_plugin(*contract, {fields, static_cast<std::size_t>(count)});
  });
  return plugin.release();
}

void trtstack_plugin_destroy(TrtstackPlugin* plugin) { delete plugin; }

const TrtstackSignature* trtstack_plugin_signature(const TrtstackPlugin* plugin) {
  return &plugin->signature;
}

std::int32_t trtstack_plugin_check_types(const TrtstackPlugin* plugin, const std::int32_t* types,
                                         std::int32_t count) {
  return check_inputs(*plugin, count, [&](std::int32_t i, const TrtstackTensor& input) {
    require(types[i] == input.type, "'", input.name, "' must be ", type_name(input.type));
  });
}

std::int32_t trtstack_plugin_check_shapes(const TrtstackPlugin* plugin, const TrtstackShape* shapes,
                                          std::int32_t count) {
  return check_inputs(*plugin, count, [&](std::int32_t i, const TrtstackTensor& input) {
    const auto [rank, rows, width] = shapes[i];
    require(rank == input.shape.rank, "'", input.name, "' has ", rank, " dimensions, not ",
            input.shape.rank);
    require(rank == 1 || width == input.shape.width, "'", input.name, "' is ", width, " wide, not ",
            input.shape.width);
    const std::int64_t expected = input.rows_of < 0 ? input.shape.rows : shapes[input.rows_of].rows;
    require(rows == expected || expected == kAnyRows || (rows == kAnyRows && input.rows_of >= 0),
            "'", input.name, "' has ", rows, " rows, not ", expected);
  });
}

const char* trtstack_plugin_error() { return latest_error.c_str(); }
