// The real library is tested from Python. This one can be stalled, and has a reference.
#include <string>

#include "executor/guided/llguidance_api.h"
#include "fake_grammar.h"
#include "fake_model.h"

namespace trtstack::testing {
namespace {

struct FakeMatcher {
  std::string guide;
  FakeGrammar grammar;
  bool has_consumed = false;
  const char* error = nullptr;
};

FakeMatcher& matcher_at(void* handle) { return *static_cast<FakeMatcher*>(handle); }

}  // namespace

FakeLibraryState& fake_library() {
  static FakeLibraryState state;
  return state;
}

#pragma GCC visibility push(default)
extern "C" {

void* llg_new_tokenizer_v2(const llg::TokenizerInit*, char*, std::size_t) {
  return &fake_library();
}
void llg_free_tokenizer(void*) {}
void llg_constraint_init_set_defaults(llg::MatcherInit*, const void*) {}

void* llg_new_matcher(const llg::MatcherInit*, const char*, const char* guide) {
  if (std::string_view(guide).starts_with(kSlowToCompile)) fake_library().gate_is_open.wait(false);
  ++fake_library().num_compiled;
  return new FakeMatcher{guide, FakeGrammar(guide), false,
                         guide == kBadGuide ? "bad syntax" : nullptr};
}

void* llg_clone_matcher(const void* handle) {
  return new FakeMatcher(*static_cast<const FakeMatcher*>(handle));
}

void llg_free_matcher(void* handle) { delete &matcher_at(handle); }
const char* llg_matcher_get_error(void* handle) { return matcher_at(handle).error; }
std::size_t llg_matcher_get_mask_byte_size(const void*) { return sizeof(std::uint32_t); }
bool llg_matcher_is_accepting(void* handle) { return matcher_at(handle).grammar.is_complete(); }

std::int32_t llg_matcher_consume_tokens(void* handle, const std::uint32_t* tokens,
                                        std::size_t count) {
  FakeMatcher& matcher = matcher_at(handle);
  for (const TokenId token : std::span(tokens, count)) {
    if (!matcher.grammar.allows(token)) matcher.error = "broken rule: a forbidden token";
    matcher.grammar.consume(token);
    matcher.has_consumed = true;
  }
  return matcher.error != nullptr ? -1 : 0;
}

std::int32_t llg_matcher_compute_mask_into(void* handle, std::uint32_t* words, std::size_t) {
  FakeMatcher& matcher = matcher_at(handle);
  if (matcher.has_consumed && matcher.guide == kSlowToMask) {
    ++fake_library().num_slow_masks;
    fake_library().gate_is_open.wait(false);
  }
  if (matcher.has_consumed && matcher.guide == kCostlyGuide) matcher.error = "out of fuel";
  *words = matcher.grammar.is_complete() ? 1U << kVocabSize : 0;  // the library's own end token
  for (TokenId token = 0; token < kVocabSize; ++token) {
    if (matcher.grammar.allows(token)) *words |= 1U << token;
  }
  return matcher.error != nullptr ? -1 : 0;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace trtstack::testing
