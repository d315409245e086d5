#include <algorithm>
#include <array>

#include "backends/cpu/context.h"

namespace trtstack::cpu {
namespace {

// y = x * activation(gate). Through a buffer, since the kernel reads whole panels.
void multiply_by_gate(const GateOp& op, const float* x, const float* gate, float* y,
                      const KernelSet& kernels) {
  constexpr int kChunk = 16 * kPanelRows;
  std::array<float, kChunk> chunk{};
  for (int first = 0; first < op.input.width; first += kChunk) {
    const int count = std::min(kChunk, op.input.width - first);
    if (op.is_scalar) {
      std::fill_n(chunk.data(), count, *gate);
    } else {
      std::copy_n(gate + first, count, chunk.data());
    }
    kernels.activate({op.activation, false, chunk.data(), 0, 1, count, chunk.data(), 0});
    for (int i = 0; i < count; ++i) y[first + i] = x[first + i] * chunk[i];
  }
}

void gate_row(const GateOp& op, int row, const Context& context) {
  const float* x = context.row_of(op.input, row);
  float* y = context.row_of(op.output, row);
  const auto normalize = [&](const GateNorm& norm, const float* from) {
    const auto* scale = context.memory->address<float>(norm.scale);
    for (int at = 0; at < op.input.width; at += norm.size) {
      context.kernels.normalize(NormKind::kRms, from + at, norm.size, norm.epsilon, scale + at,
                                y + at);
    }
  };
  if (op.norm && !op.norm->follows_gate) {
    normalize(*op.norm, x);
    x = y;
  }
  multiply_by_gate(op, x, context.row_of(op.gate, row), y, context.kernels);
  if (op.norm && op.norm->follows_gate) normalize(*op.norm, y);
}

}  // namespace

template <>
Kernel bind_operation(const GateOp& op, Context& context) {
  return [op, &context] {
    context.for_rows(context.step.num_rows(op.input), op.input.width,
                     [&](int row) { gate_row(op, row, context); });
  };
}

}  // namespace trtstack::cpu
