#include "runtime/engine/plan_reader.h"

#include <doctest/doctest.h>

#include <nlohmann/json.hpp>

namespace trtstack {
namespace {

using Json = nlohmann::json;

constexpr std::size_t kDataSize = 4096;

Json one_layer_plan() {
  return Json::parse(R"({
    "target": "cpu", "vocab_size": 10, "arena_bytes_per_row": 256,
    "kv_groups": [{"num_layers": 1, "num_kv_heads": 1, "head_size": 4, "dtype": "float16",
                   "kind": "paged_kv", "bytes_per_token": 16}],
    "inputs": ["input_ids", "positions", "output_rows"], "outputs": {"logits": "logits"},
    "values": {
      "hidden": {"rows": "tokens", "dtype": "float32", "width": 8, "offset": 0},
      "qkv": {"rows": "tokens", "dtype": "float32", "width": 16, "offset": 32},
      "attended": {"rows": "tokens", "dtype": "float32", "width": 8, "offset": 0},
      "selected": {"rows": "outputs", "dtype": "float32", "width": 8, "offset": 32},
      "normed": {"rows": "outputs", "dtype": "float32", "width": 8, "offset": 64},
      "logits": {"rows": "outputs", "dtype": "float32", "width": 12}},
    "weights": {
      "table": {"rows": 12, "columns": 8, "element": "float32", "group_size": 8, "layout": "x",
                "activations": "unquantized", "data": {"dtype": "uint8", "offset": 0, "size": 384}},
      "qkv": {"rows": 16, "columns": 8, "element": "float32", "group_size": 8, "layout": "x",
              "activations": "unquantized", "data": {"dtype": "uint8", "offset": 512, "size": 512}}},
    "operations": [
      {"op": "embedding", "name": "embed", "table": "table", "output": "hidden"},
      {"op": "linear", "name": "qkv", "weight": "qkv", "activation": "identity", "gated": false,
       "input": "hidden", "output": "qkv"},
      {"op": "attention", "name": "attend", "num_heads": 2, "scale": 0.5, "kv_group": 0,
       "kv_layer": 0, "qkv": "qkv", "output": "attended",
       "rope": {"magnitude": 1, "inverse_frequencies": {"dtype": "float32", "offset": 1024, "size": 8}}},
      {"op": "select_rows", "name": "select", "input": "attended", "output": "selected"},
      {"op": "norm", "name": "norm", "kind": "rms", "epsilon": 1e-5, "input": "selected",
       "output": "normed", "scale": {"dtype": "float32", "offset": 1280, "size": 32}},
      {"op": "linear", "name": "head", "weight": "table", "activation": "identity", "gated": false,
       "input": "normed", "output": "logits"}]})");
}

Plan read(const std::string& text) { return read_plan(std::as_bytes(std::span(text)), kDataSize); }

TEST_CASE("names are resolved into the operations") {
  const Plan plan = read(one_layer_plan().dump());
  CHECK(plan.logits_width == 12);
  CHECK(plan.kv_groups.at(0).bytes_per_token() == 16);
  const auto& qkv = std::get<LinearOp>(plan.operations.at(1).op);
  CHECK(qkv.weight.data.offset == 512);
  CHECK(qkv.output == std::get<AttentionOp>(plan.operations.at(2).op).qkv);
}

TEST_CASE("a damaged plan is refused with the cause") {
  const struct {
    const char* field;
    Json value;
    const char* cause;
  } faults[] = {
      {"/vocab_size", 13, "smaller than the vocabulary"},
      {"/vocab_size", "ten", "'vocab_size' must be an integer"},
      {"/kv_groups/0/head_size", -4, "'head_size' must be an integer"},
      {"/kv_groups/0/window", 0, "window is empty"},
      {"/operations", Json::array(), "must end in its logits"},
      {"/outputs/logits", "normed", "must end in its logits"},
      {"/outputs/logits", "scores", "'scores' is missing"},
      {"/outputs/hidden", "normed", "'hidden' is not a field"},
      {"/inputs/1", "pixels", "'inputs' has the unknown value 'pixels'"},
      {"/kv_groups/0/kind", "recurrent", "'kind' has the unknown value 'recurrent'"},
      {"/kv_groups/0/bytes_per_token", 32, "'bytes_per_token' is not the 16"},
      {"/operations/1/op", "pooling3d", "'pooling3d' is not an operation"},
      {"/operations/1/gated", true, "operation 'qkv': 'output' is 16 wide, not 8"},
      {"/operations/1/input", "nothing", "'nothing' is missing"},
      {"/operations/2/kv_layer", 1, "no layer 1"},
      {"/operations/2/kv_group", 1, "no KV group 1"},
      {"/operations/2/rope/inverse_frequencies/size", 12, "3 RoPE frequencies"},
      {"/operations/4/scale/size", 16, "'scale' must hold 8 float32"},
      {"/values/qkv/offset", 16, "overlaps"},
      {"/values/qkv/offset", 200, "outside the arena"},
      {"/values/qkv/offset", UINT64_MAX - 8, "outside the arena"},
      {"/values/normed/offset", nullptr, "no place in the arena"},
      {"/values/normed/rows", "tokens", "wrong kind of rows"},
      {"/values/logits/dtype", "float16", "logits must be float32"},
      {"/weights/qkv/data/offset", 8, "not aligned"},
      {"/weights/qkv/data/size", UINT64_MAX, "outside the data section"},
      {"/weights/qkv/group_size", 3, "do not divide"},
      {"/weights/qkv/element", "lut4", "needs a 'table' of 16"},
      {"/weights/qkv/element", "mxfp4", "groups of 32"},
      {"/weights/qkv/table", Json::array({-1, 1}), "needs a 'table' of 16"},
      {"/weights/qkv/table", Json::array({200}), "must hold small integers"},
      {"/weights/qkv/element", "int3", "unknown value 'int3'"},
      {"/sinks", 4, "'sinks' is not a field of this release"},
      {"/tensorrt", Json::object(), "'tensorrt' is not a field"},
      {"/kv_groups/0/sinks", 4, "'sinks' is not a field"},
      {"/operations/2/slopes", nullptr, "operation 'attend': 'slopes' is not a field"},
      {"/operations/2/rope/sections", 3, "operation 'attend': 'sections' is not a field"},
      {"/operations/2/rope", 3, "'rope' must be an object"},
      {"/operations/4/scale/stride", 2, "operation 'norm': 'stride' is not a field"},
      {"/values/qkv/stride", 2, "value 'qkv': 'stride' is not a field"},
      {"/weights/qkv/codebook", 2, "weight 'qkv': 'codebook' is not a field"},
  };
  for (const auto& fault : faults) {
    Json plan = one_layer_plan();
    plan[Json::json_pointer(fault.field)] = fault.value;
    CHECK_THROWS_WITH(read(plan.dump()), doctest::Contains(fault.cause));
  }
  CHECK_THROWS_WITH(read(one_layer_plan().dump().substr(0, 100)), "its JSON is malformed");
}

}  // namespace
}  // namespace trtstack
