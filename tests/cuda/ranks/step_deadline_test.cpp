#include "backends/cuda/step_deadline.h"

#include <doctest/doctest.h>

namespace trtstack::cuda::test {
namespace {

using std::chrono::seconds;

// The first count after the rank has moved only takes note of that.
void let_pass(StepDeadline& deadline, int count) {
  for (int i = 0; i <= count; ++i) deadline.count(seconds(1));
}

TEST_CASE("only the time inside one step counts against the deadline") {
  StepDeadline deadline(seconds(3));
  CHECK_NOTHROW(let_pass(deadline, 10));
  for (int step = 0; step < 3; ++step) {
    const StepDeadline::Timed timed(deadline);
    CHECK_NOTHROW(let_pass(deadline, 2));
  }
  CHECK_NOTHROW(let_pass(deadline, 10));

  const StepDeadline::Timed outer(deadline);
  {
    const StepDeadline::Timed inner(deadline);
    CHECK_NOTHROW(let_pass(deadline, 2));
  }
  CHECK_THROWS_WITH(let_pass(deadline, 3), doctest::Contains("did not end within 3 s"));
}

}  // namespace
}  // namespace trtstack::cuda::test
