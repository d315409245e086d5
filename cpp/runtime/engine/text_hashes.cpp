#include "runtime/engine/text_hashes.h"

#include <string_view>

#include "support/hasher.h"

namespace trtstack {
namespace {

std::string_view text_of(const MappedFile& file) {
  return {reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size()};
}

std::string_view without_byte_order_mark(std::string_view text) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  return text.starts_with(kMark) ? text.substr(kMark.size()) : text;
}

std::string sha256_of_text(std::string_view text) {
  return to_hex(Hasher().add(std::as_bytes(std::span(text))).finish());
}

}  // namespace

bool text_has_sha256(const MappedFile& file, const std::string& digest) {
  if (sha256_of_text(text_of(file)) == digest) return true;
  std::string plain;
  for (std::string_view rest = without_byte_order_mark(text_of(file)); !rest.empty();
       rest.remove_prefix(1)) {
    if (!rest.starts_with("\r\n")) plain += rest.front();
  }
  return sha256_of_text(plain) == digest;
}

bool config_has_sha256(const MappedFile& file, const std::string& digest) {
  std::string text(without_byte_order_mark(text_of(file)));
  if (const auto at = text.find(digest); at != std::string::npos) text.erase(at, digest.size());
  std::erase_if(text, [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; });
  return sha256_of_text(text) == digest;
}

}  // namespace trtstack
