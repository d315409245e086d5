// llguidance, loaded at run time through its C API. Errors are std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "trtstack/request.h"

namespace trtstack {

// llguidance recurses along a chain of rules, and running out of stack would end the process. This
// holds the longest chain that fits in a guide. Only the part in use takes memory.
inline constexpr std::size_t kLlguidanceStackBytes = std::size_t{512} << 20U;

// The library together with one tokenizer. Any threads may share it.
class Llguidance;

std::shared_ptr<const Llguidance> load_llguidance(const std::filesystem::path& library,
                                                  const std::string& tokenizer_json,
                                                  std::int32_t vocab_size);

// A position in a grammar. It knows nothing of end ids. Several threads may copy one at once, and
// a copy shares no lock with its original. After an error it is of no further use.
class Matcher {
 public:
  // `syntax` is "json_schema", "regex" or "lark".
  Matcher(std::shared_ptr<const Llguidance> library, const char* syntax, const std::string& text);
  Matcher(const Matcher& other);
  Matcher& operator=(const Matcher&) = delete;
  ~Matcher();

  void consume(std::span<const TokenId> tokens);
  // The tokens that may come next, as in SampleSpec::first_mask_word.
  void compute_mask(std::vector<std::uint32_t>& words);
  // Whether the output may end here.
  bool is_complete();

 private:
  [[noreturn]] void throw_error() const;

  std::shared_ptr<const Llguidance> library_;
  void* handle_;
};

}  // namespace trtstack
