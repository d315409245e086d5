// The list of operations. docs/internals/adding-an-operation.md says what each must provide.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "runtime/engine/operations/all_reduce.h"
#include "runtime/engine/operations/attention.h"
#include "runtime/engine/operations/clamped_gate.h"
#include "runtime/engine/operations/clip.h"
#include "runtime/engine/operations/columns.h"
#include "runtime/engine/operations/convolution.h"
#include "runtime/engine/operations/elementwise.h"
#include "runtime/engine/operations/embedding.h"
#include "runtime/engine/operations/encoder_attention.h"
#include "runtime/engine/operations/experts.h"
#include "runtime/engine/operations/gate.h"
#include "runtime/engine/operations/grouped_linear.h"
#include "runtime/engine/operations/image_input.h"
#include "runtime/engine/operations/indexer.h"
#include "runtime/engine/operations/latent_attention.h"
#include "runtime/engine/operations/linear.h"
#include "runtime/engine/operations/merge_rows.h"
#include "runtime/engine/operations/norm.h"
#include "runtime/engine/operations/pick_experts.h"
#include "runtime/engine/operations/pool.h"
#include "runtime/engine/operations/scan.h"
#include "runtime/engine/operations/select_rows.h"
#include "runtime/engine/operations/spread_logits.h"
#include "runtime/engine/operations/streams.h"

namespace trtstack {

// clang-format off
using AnyOp = std::variant<
    EmbeddingOp,
    NormOp,
    LinearOp,
    AttentionOp,
    SelectRowsOp,
    ExpertsOp,
    AllReduceOp,
    GroupedLinearOp,
    LatentAttentionOp,
    IndexerOp,
    MergeStreamsOp,
    UpdateStreamsOp,
    PickExpertsOp,
    ClampedGateOp,
    EncoderAttentionOp,
    PoolOp,
    ConvolutionOp,
    ScanOp,
    GateOp,
    ImageInputOp,
    MergeRowsOp,
    ClipOp,
    SpreadLogitsOp,
    ElementwiseOp,
    ColumnsOp>;
// clang-format on

// None of its outputs overlaps another of its values.
struct Operation {
  std::string name;
  AnyOp op;

  static void fields(auto& operation, auto&& field) {
    std::visit([&](auto& own) { own.fields(own, field); }, operation.op);
  }
};

// Calls visit(Op{}) for each type of operation.
void for_each_operation_type(const auto& visit) {
  [&]<class... Ops>(std::type_identity<std::variant<Ops...>> /*list*/) {
    (visit(Ops{}), ...);
  }(std::type_identity<AnyOp>{});
}

// Whether the operation's check() has fixed this value's type, which is then not the activations'.
inline bool has_own_type(const Operation& operation, const Value& value) {
  return std::visit(
      [&](const auto& op) {
        if constexpr (requires { op.has_own_type(value); }) return op.has_own_type(value);
        return false;
      },
      operation.op);
}

// Each in the order of the operation's fields.
struct Operands {
  std::vector<Value> inputs;
  std::vector<Value> outputs;
};

inline Operands operands_of(const Operation& operation) {
  Operands operands;
  for_each_field<Value>(operation, [&](const Value& value, FieldUse use) {
    (use == kWritten ? operands.outputs : operands.inputs).push_back(value);
  });
  return operands;
}

}  // namespace trtstack
