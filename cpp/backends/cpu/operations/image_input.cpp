#include <algorithm>
#include <functional>

#include "backends/cpu/context.h"

namespace trtstack::cpu {

template <>
Kernel bind_operation(const ImageInputOp& op, Context& context) {
  return [op, stride = std::ptrdiff_t{context.plan->image_width}, &context] {
    const int width = op.output.width;
    context.for_rows(context.step.num_rows(op.output), width, [&](int row) {
      const ImageRun* run = context.step.images[row];
      float* output = context.row_of(op.output, row);
      if (op.input && (op.adds || run == nullptr)) {
        std::copy_n(context.row_of(*op.input, row), width, output);
      } else {
        std::fill_n(output, width, 0.0F);
      }
      if (run == nullptr) return;
      const float* own = run->rows.get() + (row - run->first_token) * stride + op.first;
      std::transform(output, output + width, own, output, std::plus());
    });
  };
}

}  // namespace trtstack::cpu
