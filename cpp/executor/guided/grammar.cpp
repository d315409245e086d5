#include "executor/guided/grammar.h"

#include <stdexcept>
#include <string>
#include <string_view>

namespace trtstack {
namespace {

constexpr std::string_view kBlanks = " \t\r\n";
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
// A space, or a line break and its indent. Left unbounded, a small model pads without end.
constexpr std::string_view kJsonOptions =
    R"("x-guidance":{"whitespace_pattern":"\\x20|\\x0A[\\x20\\x09]{0,20}"})";

// Spliced in as text, which keeps the order of properties and every digit of a number. Of two
// equal keys the later counts, so a schema's own options replace ours.
std::string with_bounded_whitespace(std::string schema) {
  const std::size_t first = schema.find_first_not_of(kBlanks);
  if (first == std::string::npos) return schema;
  if (schema.compare(first, 4, "true") == 0) schema.replace(first, 4, "{}");
  const std::size_t second = schema.find_first_not_of(kBlanks, first + 1);
  if (schema[first] != '{' || second == std::string::npos) return schema;
  return schema.insert(first + 1, std::string(kJsonOptions) + (schema[second] == '}' ? "" : ","));
}

Matcher compile(const std::shared_ptr<const Llguidance>& library,
                const GuidedDecodingParams& params) {
  if (params.guide_type == GuideType::kRegex) return {library, "regex", params.guide};
  const std::string text =
      params.guide_type == GuideType::kJson
          ? R"({"type":"object"})"
          : params.guide.substr(params.guide.starts_with(kByteOrderMark) ? kByteOrderMark.size()
                                                                         : 0);
  if (params.guide_type == GuideType::kLarkGrammar) return {library, "lark", text};
  try {
    return {library, "json_schema", with_bounded_whitespace(text)};
  } catch (const std::runtime_error&) {
    // Fails too, and counts columns in the text that the caller wrote.
    const Matcher as_written(library, "json_schema", text);
    throw;
  }
}

}  // namespace

Grammar::Grammar(const std::shared_ptr<const Llguidance>& library,
                 const GuidedDecodingParams& params)
    : start(compile(library, params)) {
  start.compute_mask(first_mask);
  allows_empty_output = start.is_complete();
}

}  // namespace trtstack
