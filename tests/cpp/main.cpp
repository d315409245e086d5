#include <cstdlib>

#include "run_cases.h"

int main(int argc, char** argv) {
  doctest::Context context(argc, argv);
  if (std::getenv("TRTSTACK_SLOW_TESTS") == nullptr)
    context.addFilter("test-suite-exclude", "slow");
  return trtstack::test::run_cases(context);
}
