#include "executor/guided/llguidance.h"

#include <dlfcn.h>

#include <array>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "executor/guided/llguidance_api.h"
#include "executor/guided/vocabulary.h"
#include "support/arithmetic.h"
#include "support/message.h"

namespace trtstack {
namespace {

// An error may quote the whole grammar. It is cut between two UTF-8 characters.
std::string abridge(std::string_view error) {
  std::size_t length = 1000;
  if (error.size() <= length) return std::string(error);
  while (length > 0 && (static_cast<unsigned char>(error[length]) & 0xC0U) == 0x80U) --length;
  return std::string(error.substr(0, length)) + "...";
}

// Never closed: the library keeps thread-local state.
void* open_library(const std::filesystem::path& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error(message("llguidance did not load: ", dlerror()));
  return library;
}

}  // namespace

class Llguidance {
  struct Symbol {
    void* address;
    template <typename Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol find(const char* name) const {
    void* address = dlsym(library_, name);
    if (address == nullptr) {
      throw std::runtime_error(message("the library lacks ", name, ", so is not llguidance 1.9"));
    }
    return {address};
  }

  void* library_;  // first, since the functions below are looked up in it

 public:
  // llguidance wants one end token. It gets an id past the model's, which no mask reaches.
  Llguidance(const std::filesystem::path& path, const std::vector<std::string>& vocabulary)
      : library_(open_library(path)), vocab_size(static_cast<std::int32_t>(vocabulary.size())) {
    std::vector<std::uint32_t> lengths(vocab_size + 1);
    std::string bytes;
    for (std::int32_t id = 0; id < vocab_size; ++id) {
      lengths[id] = static_cast<std::uint32_t>(vocabulary[id].size());
      bytes += vocabulary[id];
    }
    const llg::TokenizerInit init{
        .vocab_size = static_cast<std::uint32_t>(vocab_size) + 1,
        .end_token = static_cast<std::uint32_t>(vocab_size),
        .token_lengths = lengths.data(),
        .token_bytes = reinterpret_cast<const std::uint8_t*>(bytes.data()),
        .tokenize_greedily = true};
    std::array<char, 4096> error{};
    tokenizer = new_tokenizer(&init, error.data(), error.size());
    if (tokenizer == nullptr) {
      throw std::runtime_error("llguidance cannot use the tokenizer: " + abridge(error.data()));
    }
  }
  Llguidance(const Llguidance&) = delete;
  Llguidance& operator=(const Llguidance&) = delete;
  ~Llguidance() { free_tokenizer(tokenizer); }

  llg::NewTokenizer* new_tokenizer = find("llg_new_tokenizer_v2");
  llg::Free* free_tokenizer = find("llg_free_tokenizer");
  llg::SetDefaults* set_defaults = find("llg_constraint_init_set_defaults");
  llg::NewMatcher* new_matcher = find("llg_new_matcher");
  llg::CloneMatcher* clone_matcher = find("llg_clone_matcher");
  llg::Free* free_matcher = find("llg_free_matcher");
  llg::GetError* get_error = find("llg_matcher_get_error");
  llg::ConsumeTokens* consume_tokens = find("llg_matcher_consume_tokens");
  llg::MaskBytes* mask_bytes = find("llg_matcher_get_mask_byte_size");
  llg::ComputeMask* compute_mask = find("llg_matcher_compute_mask_into");
  llg::IsAccepting* is_accepting = find("llg_matcher_is_accepting");

  std::int32_t vocab_size;
  void* tokenizer = nullptr;
};

std::shared_ptr<const Llguidance> load_llguidance(const std::filesystem::path& library,
                                                  const std::string& tokenizer_json,
                                                  std::int32_t vocab_size) {
  return std::make_shared<const Llguidance>(library, read_vocabulary(tokenizer_json, vocab_size));
}

Matcher::Matcher(std::shared_ptr<const Llguidance> library, const char* syntax,
                 const std::string& text)
    : library_(std::move(library)) {
  llg::MatcherInit init{};
  library_->set_defaults(&init, library_->tokenizer);
  init.buffer_log_level = init.stderr_log_level = 0;
  init.limits.verbose_errors = false;  // they would repeat the output
  handle_ = library_->new_matcher(&init, syntax, text.c_str());
  if (library_->get_error(handle_) == nullptr) return;
  const std::unique_ptr<void, llg::Free*> failed(handle_, library_->free_matcher);
  throw_error();
}

Matcher::Matcher(const Matcher& other)
    : library_(other.library_), handle_(library_->clone_matcher(other.handle_)) {}

Matcher::~Matcher() { library_->free_matcher(handle_); }

void Matcher::consume(std::span<const TokenId> tokens) {
  const auto* ids = reinterpret_cast<const std::uint32_t*>(tokens.data());
  if (library_->consume_tokens(handle_, ids, tokens.size()) != 0) throw_error();
}

// The library's mask is longer than the model's. Ids that pad the model's vocabulary have no
// bytes, and are never allowed.
void Matcher::compute_mask(std::vector<std::uint32_t>& words) {
  const std::size_t bytes = library_->mask_bytes(handle_);
  words.resize(bytes / sizeof(std::uint32_t));
  if (library_->compute_mask(handle_, words.data(), bytes) != 0) throw_error();
  words.resize(ceil_div(library_->vocab_size, 32));
  if (const std::uint32_t used = library_->vocab_size % 32; used > 0) {
    words.back() &= (1U << used) - 1;
  }
}

bool Matcher::is_complete() { return library_->is_accepting(handle_); }

void Matcher::throw_error() const {
  const char* error = library_->get_error(handle_);
  throw std::runtime_error(error != nullptr ? abridge(error) : "llguidance gave no reason");
}

}  // namespace trtstack
