// A language over the fake model's tokens, in which a hash of the guide and of all the output
// decides what may follow. fake_llguidance.cpp serves it through llguidance's C API.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

#include "runtime/sampling_spec.h"
#include "trtstack/request.h"

namespace trtstack::testing {

class FakeGrammar {
 public:
  explicit FakeGrammar(std::string_view guide) {
    for (const char letter : guide) consume(letter);
  }

  void consume(TokenId token) { state_ = mix_bits(state_ ^ static_cast<std::uint64_t>(token)); }
  bool is_complete() const { return state_ % 4 == 0; }
  bool is_exhausted() const { return state_ % 16 == 0; }
  bool allows(TokenId token) const { return !is_exhausted() && mix_bits(state_ + token) % 4 != 0; }

 private:
  std::uint64_t state_ = 0;
};

// These guides misbehave.
inline constexpr std::string_view kBadGuide = "does not parse";
inline constexpr std::string_view kCostlyGuide = "fails after a token";
inline constexpr std::string_view kSlowToCompile = "compiles once the gate opens";  // as a prefix
inline constexpr std::string_view kSlowToMask = "goes on once the gate opens";

struct FakeLibraryState {
  std::atomic<bool> gate_is_open = true;
  std::atomic<std::int32_t> num_compiled = 0;
  std::atomic<std::int32_t> num_slow_masks = 0;  // begun

  void open_gate() {
    gate_is_open = true;
    gate_is_open.notify_all();
  }
};

[[gnu::visibility("default")]] FakeLibraryState& fake_library();

}  // namespace trtstack::testing
