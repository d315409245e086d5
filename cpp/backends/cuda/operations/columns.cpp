#include "elementwise/columns.h"

#include <algorithm>

#include "backends/cuda/context.h"

namespace trtstack::cuda {

template <>
Kernel bind_operation(const ColumnsOp& op, Context& context) {
  static_assert(ColumnsOp::kMaxPieces == ColumnsArguments::kMaxPieces);
  ColumnsArguments arguments{.width = op.output.width, .output = context.memory.address(op.output)};
  std::ranges::transform(op.pieces, arguments.pieces, [&](const Piece& piece) {
    return ColumnsArguments::Piece{context.memory.address(piece.input), piece.input.width,
                                   piece.first, piece.width, piece.place};
  });
  return [arguments, kind = op.output.rows, &step = context.step]() mutable {
    arguments.rows = step.count(kind);
    launch_columns(arguments, step.stream);
  };
}

}  // namespace trtstack::cuda
