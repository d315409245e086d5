// Runs a program's doctest cases, so that none passes without having checked something.
#pragma once

#include <doctest/doctest.h>

#include <string_view>

namespace trtstack::test {

inline constexpr int kSkippedStatus = 77;  // CTest's SKIP_RETURN_CODE

// Says why the current case cannot run on this machine. It should then return.
void skip_case(std::string_view reason);

// The exit status. It is 1 if a case failed or made no assertion, or if no case was selected; else
// kSkippedStatus if one was skipped.
int run_cases(doctest::Context& context);

}  // namespace trtstack::test
