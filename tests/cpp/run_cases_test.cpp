// Each case is run alone, and tests/CMakeLists.txt has the exit status that it must give.
#include "run_cases.h"

#include <vector>

TEST_CASE("a loop over nothing") {
  for (const int value : std::vector<int>()) CHECK(value > 0);
}

TEST_CASE("a skip") { trtstack::test::skip_case("needs what is not here"); }

TEST_CASE("a skip after a failure") {
  FAIL_CHECK("as planned");
  trtstack::test::skip_case("needs what is not here");
}
