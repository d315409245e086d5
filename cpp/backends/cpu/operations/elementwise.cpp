#include <algorithm>
#include <array>
#include <functional>
#include <memory>

#include "backends/cpu/context.h"

namespace trtstack::cpu {
namespace {

// Through a buffer, since the kernel reads whole panels.
void activate_in_place(Activation activation, float* y, int width, const KernelSet& kernels) {
  constexpr int kChunk = 16 * kPanelRows;
  std::array<float, kChunk> chunk{};
  for (int first = 0; first < width; first += kChunk) {
    const int count = std::min(kChunk, width - first);
    std::copy_n(y + first, count, chunk.data());
    kernels.activate({activation, false, chunk.data(), 0, 1, count, y + first, 0});
  }
}

void map_row(const ElementwiseOp& op, int row, RopeTable* rope, const Context& context) {
  const int width = op.input.width;
  float* y = context.row_of(op.output, row);
  std::copy_n(context.row_of(op.input, row), width, y);
  if (op.rotation) {
    rope->set_position(row, context.step.rope_position(row), context.step.slices[row]->is_long);
    const auto rotate = op.rotation->interleaved ? &RopeTable::rotate<true> : &RopeTable::rotate<>;
    for (int at = 0; at < width; at += op.rotation->head_size) (rope->*rotate)(row, y + at);
  }
  const float scale =
      op.scale * (op.position_scale ? op.position_scale->at(context.step.positions[row]) : 1);
  for (int i = 0; i < width; ++i) y[i] *= scale;
  const auto combine = [&](const float* others, auto function) {
    if (others != nullptr) std::transform(y, y + width, others, y, function);
  };
  combine(context.memory->address<float>(op.gains), std::multiplies());
  combine(op.factor ? context.row_of(*op.factor, row) : nullptr, std::multiplies());
  combine(op.addend ? context.row_of(*op.addend, row) : nullptr, std::plus());
  combine(context.memory->address<float>(op.bias), std::plus());
  if (op.activation != Activation::kIdentity) {
    activate_in_place(op.activation, y, width, context.kernels);
  }
  if (op.soft_cap) context.kernels.soft_cap(y, width, *op.soft_cap);
}

}  // namespace

template <>
Kernel bind_operation(const ElementwiseOp& op, Context& context) {
  std::shared_ptr<RopeTable> rope;
  if (op.rotation) {
    rope = std::make_shared<RopeTable>(RopeTable::Rotation::of(op.rotation->rope, *context.memory),
                                       context.limits.max_tokens, context.host_memory);
  }
  return [op, rope, &context] {
    context.for_rows(context.step.num_rows(op.input), op.input.width,
                     [&](int row) { map_row(op, row, rope.get(), context); });
  };
}

}  // namespace trtstack::cpu
