#include "executor/requests/token_rules.h"

#include <cstddef>
#include <limits>
#include <utility>

namespace trtstack {
namespace {

constexpr float kBanned = -std::numeric_limits<float>::infinity();

void combine(TokenAdjustment& entry, const TokenAdjustment& more) {
  entry.bias += more.bias;
  entry.times_generated += more.times_generated;
  entry.in_prompt |= more.in_prompt;
}

Adjustments in_order(std::vector<TokenAdjustment> entries) {
  std::ranges::sort(entries, {}, &TokenAdjustment::token);
  Adjustments ordered;
  for (const TokenAdjustment& entry : entries) {
    if (ordered.empty() || ordered.back().token != entry.token) ordered.push_back({entry.token});
    combine(ordered.back(), entry);
  }
  return ordered;
}

}  // namespace

void merge_adjustments(std::span<const TokenAdjustment> a, std::span<const TokenAdjustment> b,
                       std::vector<TokenAdjustment>& out) {
  while (!a.empty() && !b.empty()) {
    if (b.front().token < a.front().token) std::swap(a, b);
    const auto run_end = std::ranges::find_if(
        a, [&](const TokenAdjustment& entry) { return entry.token > b.front().token; });
    out.insert(out.end(), a.begin(), run_end);
    a = {run_end, a.end()};
    if (out.back().token == b.front().token) {
      combine(out.back(), b.front());
      b = b.subspan(1);
    }
  }
  out.insert(out.end(), a.begin(), a.end());
  out.insert(out.end(), b.begin(), b.end());
}

// Knuth, Morris and Pratt's search, so that no text or size makes it quadratic.
Adjustments ngram_bans(std::span<const TokenId> tokens, std::span<const TokenId> drafts,
                       std::int32_t size) {
  Tokens joined;
  if (!drafts.empty()) {
    joined.assign(tokens.begin(), tokens.end());
    joined.insert(joined.end(), drafts.begin(), drafts.end());
    tokens = joined;
  }
  if (std::ssize(tokens) < size) return {};
  const std::span<const TokenId> start = tokens.last(size - 1);
  std::vector<std::size_t> border(size);  // [n]: of the first n tokens of `start`
  const auto advance = [&](std::size_t matched, TokenId token) {
    while (matched > 0 && (matched == start.size() || start[matched] != token)) {
      matched = border[matched];
    }
    return matched < start.size() && start[matched] == token ? matched + 1 : matched;
  };
  for (std::size_t n = 1; n < start.size(); ++n) border[n + 1] = advance(border[n], start[n]);

  Adjustments bans;
  std::vector<bool> is_banned;
  std::size_t matched = 0;
  for (const TokenId token : tokens) {
    if (matched == start.size()) {
      if (std::ssize(is_banned) <= token) is_banned.resize(token + 1);
      if (!is_banned[token]) bans.push_back({token, kBanned});
      is_banned[token] = true;
    }
    matched = advance(matched, token);
  }
  return in_order(std::move(bans));
}

WordIndex::WordIndex(std::vector<Word> words) {
  std::ranges::sort(words, [](const Word& a, const Word& b) {
    return std::lexicographical_compare(a.tokens.rbegin(), a.tokens.rend(), b.tokens.rbegin(),
                                        b.tokens.rend());
  });
  for (const Word& word : words) {
    if (words_.empty() || !std::ranges::equal(words_.back().tokens, word.tokens)) {
      words_.push_back({word.tokens});
    }
    words_.back().bans.insert(words_.back().bans.end(), word.bans.begin(), word.bans.end());
  }
  for (Word& word : words_) word.bans = in_order(std::move(word.bans));
}

std::vector<const WordIndex::Word*> WordIndex::ends_of(std::span<const TokenId> tokens,
                                                       std::span<const TokenId> drafts) const {
  std::vector<const Word*> found;
  const std::size_t length = tokens.size() + drafts.size();
  std::span<const Word> rest = words_;  // those longer than `matched` that end as the text does
  for (std::size_t matched = 0; matched < length && !rest.empty(); ++matched) {
    const std::size_t at = length - 1 - matched;
    const TokenId token = at < tokens.size() ? tokens[at] : drafts[at - tokens.size()];
    rest = std::ranges::equal_range(rest, token, {}, [matched](const Word& word) {
      return word.tokens[word.tokens.size() - 1 - matched];
    });
    if (!rest.empty() && rest.front().tokens.size() == matched + 1) {
      found.push_back(&rest.front());
      rest = rest.subspan(1);
    }
  }
  return found;
}

TokenRules::TokenRules(const Request& request) {
  for (const TokenId token : request.end_ids) end_bans.push_back({token, kBanned});
  end_bans = in_order(std::move(end_bans));
  for (const TokenAdjustment& ban : end_bans) end_ids.push_back(ban.token);

  std::vector<WordIndex::Word> stops;
  stops.reserve(request.stop_words.size());
  for (const Tokens& word : request.stop_words) stops.push_back({word});
  stop_words = WordIndex(std::move(stops));

  std::vector<WordIndex::Word> phrases;
  for (const Tokens& word : request.bad_words) {
    if (word.size() == 1) {
      adjustments.push_back({word.front(), kBanned});
    } else {
      phrases.push_back({std::span(word).first(word.size() - 1), {{word.back(), kBanned}}});
    }
  }
  bad_phrases = WordIndex(std::move(phrases));

  for (const auto& [token, bias] : request.logit_bias) adjustments.push_back({token, bias});
  if (request.sampling_config.repetition_penalty.value_or(1) != 1) {
    for (const TokenId token : request.input_token_ids) {
      adjustments.push_back({.token = token, .in_prompt = true});
    }
  }
  adjustments = in_order(std::move(adjustments));
}

}  // namespace trtstack
