#include <algorithm>
#include <functional>

#include "backends/cpu/context.h"

namespace trtstack::cpu {

template <>
Kernel bind_operation(const MergeRowsOp& op, Context& context) {
  return [op, &context] {
    const int width = op.output.width;
    context.for_rows(context.step.num_rows(op.output), op.input.width * op.count, [&](int row) {
      const float* input = context.row_of(op.input, std::ptrdiff_t{row} * op.count);
      float* output = context.row_of(op.output, row);
      std::copy_n(input, width, output);
      if (!op.averages) return;
      for (int i = 1; i < op.count; ++i) {
        input += width;
        std::transform(output, output + width, input, output, std::plus());
      }
      for (int i = 0; i < width; ++i) output[i] /= static_cast<float>(op.count);
    });
  };
}

}  // namespace trtstack::cpu
