#define DOCTEST_CONFIG_IMPLEMENT
#include "run_cases.h"

#include <iostream>

namespace trtstack::test {
namespace {

const char* case_name = "";
bool is_case_skipped = false;
bool has_skipped = false;
bool has_checked_nothing = false;

struct Tally final : doctest::IReporter {
  explicit Tally(const doctest::ContextOptions& /*options*/) {}

  void test_case_start(const doctest::TestCaseData& data) override {
    case_name = data.m_name;
    is_case_skipped = false;
  }

  void test_case_end(const doctest::CurrentTestCaseStats& stats) override {
    if (stats.numAssertsCurrentTest > 0 || !stats.testCaseSuccess || is_case_skipped) return;
    std::cout << "FAILED: \"" << case_name << "\" made no assertion\n";
    has_checked_nothing = true;
  }

  void test_run_end(const doctest::TestRunStats& stats) override {
    if (stats.numTestCasesPassingFilters > 0) return;
    std::cout << "FAILED: no test case was selected\n";
    has_checked_nothing = true;
  }

  void report_query(const doctest::QueryData&) override {}
  void test_run_start() override {}
  void test_case_reenter(const doctest::TestCaseData&) override {}
  void test_case_exception(const doctest::TestCaseException&) override {}
  void subcase_start(const doctest::SubcaseSignature&) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData&) override {}
  void log_message(const doctest::MessageData&) override {}
  void test_case_skipped(const doctest::TestCaseData&) override {}
};

REGISTER_LISTENER("tally", 1, Tally);

}  // namespace

void skip_case(std::string_view reason) {
  std::cout << "SKIPPED: \"" << case_name << "\" " << reason << '\n';
  is_case_skipped = has_skipped = true;
}

int run_cases(doctest::Context& context) {
  if (context.run() != 0 || has_checked_nothing) return 1;
  return has_skipped ? kSkippedStatus : 0;
}

}  // namespace trtstack::test
