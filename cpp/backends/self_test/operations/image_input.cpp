#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<ImageInputOp>(Catalog& catalog) {
  const Value row = catalog.rows(1152);
  catalog.add(ImageInputOp{.output = row});
  for (const bool adds : {false, true}) catalog.add(ImageInputOp{0, adds, row, row});
}

template <>
std::string describe(const ImageInputOp& op, const Case& /*test*/) {
  return message("image input: width ", op.output.width, note(!op.input, "alone"),
                 note(op.adds, "added"));
}

template <>
void fill(ImageInputOp& op, Planner& planner) {
  op.first = kUnreadImageColumns;
  planner.result.plan.image_width = op.first + op.output.width;
}

}  // namespace trtstack::self_test
