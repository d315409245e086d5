// The part of llguidance 1.9's C ABI that we call. Tokenizers and matchers are opaque pointers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace trtstack::llg {

struct TokenizerInit {  // LlgTokenizerInitV2
  std::size_t struct_size = sizeof(TokenizerInit);
  std::uint32_t vocab_size = 0;
  std::uint32_t end_token = 0;
  const std::uint32_t* token_lengths = nullptr;
  const std::uint8_t* token_bytes = nullptr;
  const char* tokenizer_json = nullptr;
  bool tokenize_needs_utf8 = false;
  void (*tokenize)() = nullptr;
  bool tokenize_greedily = false;  // masks then allow every way to spell a text
  const void* tokenize_data = nullptr;
  const char* const* slices = nullptr;
  const std::uint32_t* more_end_tokens = nullptr;
  std::uint32_t num_more_end_tokens = 0;
};

struct ParserLimits {  // LlgParserLimits
  std::size_t max_items_in_row;
  std::uint64_t initial_lexer_fuel;
  std::uint64_t step_lexer_fuel;
  std::size_t step_max_items;
  std::size_t max_lexer_states;
  std::size_t max_grammar_size;
  bool precompute_large_lexemes;
  bool verbose_errors;
};

struct MatcherInit {  // LlgConstraintInit
  const void* tokenizer;
  std::uint32_t buffer_log_level;
  std::uint32_t stderr_log_level;
  bool can_fast_forward;
  bool can_backtrack;
  ParserLimits limits;
  std::array<std::uint64_t, 32> room_for_later_releases;
};

// Those that return std::int32_t give 0 for success.
using NewTokenizer = void*(const TokenizerInit*, char* error, std::size_t error_size);
using Free = void(void*);
using SetDefaults = void(MatcherInit*, const void* tokenizer);
using NewMatcher = void*(const MatcherInit*, const char* syntax, const char* text);
using CloneMatcher = void*(const void* matcher);
using GetError = const char*(void* matcher);
using ConsumeTokens = std::int32_t(void* matcher, const std::uint32_t* tokens, std::size_t count);
using MaskBytes = std::size_t(const void* matcher);
using ComputeMask = std::int32_t(void* matcher, std::uint32_t* words, std::size_t bytes);
using IsAccepting = bool(void* matcher);

}  // namespace trtstack::llg
