#include "runtime/engine/plan.h"

#include <algorithm>

#include "support/arithmetic.h"

namespace trtstack {
namespace {

const DataTypeInfo& info_of(DataType type) {
  return *std::ranges::find(kDataTypes, type, &DataTypeInfo::type);
}

Operands operands(const EmbeddingOp& op) { return {{}, {op.output}}; }
Operands operands(const LinearOp& op) { return {{op.input}, {op.output}}; }
Operands operands(const AttentionOp& op) { return {{op.qkv}, {op.output}}; }
Operands operands(const SelectRowsOp& op) { return {{op.input}, {op.output}}; }
Operands operands(const ExpertsOp& op) { return {{op.input, op.router_logits}, {op.output}}; }
Operands operands(const AllReduceOp& op) { return {{op.input}, {op.output}}; }

Operands operands(const NormOp& op) {
  Operands all{{op.input}, {op.output}};
  if (op.residual) all.inputs.push_back(*op.residual);
  if (op.sum) all.outputs.push_back(*op.sum);
  return all;
}

}  // namespace

Operands operands_of(const Operation& operation) {
  return std::visit([](const auto& op) { return operands(op); }, operation.op);
}

std::string_view name_of(DataType type) { return info_of(type).name; }

std::size_t bytes_of(DataType type, std::size_t count) {
  return ceil_div(count * info_of(type).bits, 8);
}

std::size_t KvGroup::bytes_per_head() const {
  return bytes_of(dtype, head_size) + (dtype == DataType::kInt8 ? sizeof(std::uint16_t) : 0);
}

std::size_t KvGroup::bytes_per_token() const {
  return std::size_t{2} * num_layers * num_kv_heads * bytes_per_head();
}

}  // namespace trtstack
