#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdlib>

int main(int argc, char** argv) {
  doctest::Context context(argc, argv);
  if (std::getenv("TRTSTACK_SLOW_TESTS") == nullptr)
    context.addFilter("test-suite-exclude", "slow");
  return context.run();
}
