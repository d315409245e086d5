#include "backends/cpu/context.h"
#include "backends/cpu/mixed_projection.h"
#include "backends/cpu/projection.h"

namespace trtstack::cpu {

template <>
Kernel bind_operation(const LinearOp& op, Context& context) {
  if (MixedProjection::takes(op, context)) return MixedProjection(op, context);
  const Epilogue epilogue{context.memory->address<float>(op.bias), op.activation, op.gated,
                          op.soft_cap};
  const Projection projection(op.weight, epilogue, context.memory->arena_rows, false, context);
  context.linear_weights.push_back(projection.weight_bytes());
  context.adapted.add_linear(context.index, op.input.width);
  return [projection, next = context.linear_weights.size(), input = op.input, output = op.output,
          index = context.index, &context] {
    const int num_rows = context.step.num_rows(input);
    if (num_rows == 0) return;
    ProjectedRows rows{context.row_of(input, 0), context.row_of(output, 0), num_rows, 0};
    if (context.find_adapted_rows(index, input)) {
      context.adapted.shrink(rows.input, input.width);
      rows.first_adapted_row = 0;
    }
    const auto input_of = [first = rows.input, width = std::ptrdiff_t{input.width}](int row) {
      return first + row * width;
    };
    const bool is_own = num_rows <= Projection::kMaxOwnRows;
    if (!is_own && projection.needs_preparing()) {
      context.for_rows(num_rows, input.width,
                       [&](int row) { projection.prepare(input_of(row), rows, row); });
    }
    context.pool.expect(context.linear_weights[next % context.linear_weights.size()]);
    context.pool.for_ranges(projection.num_items(num_rows), projection.grain(num_rows),
                            [=, &projection](int begin, int end, int worker) {
                              is_own ? projection.prepare_and_compute(rows, input_of, begin, end,
                                                                      worker)
                                     : projection.compute(rows, begin, end);
                            });
  };
}

}  // namespace trtstack::cpu
