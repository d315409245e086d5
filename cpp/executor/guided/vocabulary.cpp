#include "executor/guided/vocabulary.h"

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "support/message.h"

namespace trtstack {
namespace {

using Json = nlohmann::json;

// A normalizer or a decoder is null, one step, or a Sequence that lists more under `key`.
void add_steps(const Json& part, const char* key, std::vector<Json>& steps) {
  if (part.is_null()) return;
  if (part.at("type") != "Sequence") return steps.push_back(part);
  for (const Json& step : part.at(key)) add_steps(step, key, steps);
}

bool replaces_text(const Json& step) {
  return step.at("type") == "Replace" && !step.at("pattern").value("String", "").empty();
}

void replace_text(const Json& step, std::string& text) {
  const auto& from = step.at("pattern").at("String").get_ref<const std::string&>();
  const auto& to = step.at("content").get_ref<const std::string&>();
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
}

// A byte-level vocabulary spells a visible byte as itself, and numbers the others from U+0100.
std::unordered_map<std::string, char> byte_level_alphabet() {
  std::unordered_map<std::string, char> bytes;  // by their letters, in UTF-8
  unsigned next_hidden = 0x100;
  for (unsigned byte = 0; byte < 0x100; ++byte) {
    const bool is_visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const unsigned code = is_visible ? byte : next_hidden++;
    const std::string letter = code < 0x80 ? std::string{static_cast<char>(code)}
                                           : std::string{static_cast<char>(0xC0U | code >> 6U),
                                                         static_cast<char>(0x80U | (code & 0x3FU))};
    bytes[letter] = static_cast<char>(byte);
  }
  return bytes;
}

// A piece with a letter from outside the alphabet stands for itself.
std::string from_byte_level(const std::string& piece) {
  static const auto kAlphabet = byte_level_alphabet();
  std::string bytes;
  for (std::size_t at = 0; at < piece.size();) {
    const std::size_t size = static_cast<unsigned char>(piece[at]) < 0x80 ? 1 : 2;
    const auto letter = kAlphabet.find(piece.substr(at, size));
    if (letter == kAlphabet.end()) return piece;
    bytes += letter->second;
    at += size;
  }
  return bytes;
}

std::string from_byte_fallback(const std::string& piece) {
  unsigned byte = 0;
  const bool is_byte = piece.size() == 6 && piece.starts_with("<0x") && piece.ends_with('>') &&
                       std::from_chars(&piece[3], &piece[5], byte, 16).ptr == &piece[5];
  return is_byte ? std::string{static_cast<char>(byte)} : piece;
}

// The decoder's other steps, Fuse and Strip, change only the ends of a whole text.
std::string decode(std::string piece, const std::vector<Json>& decoder) {
  for (const Json& step : decoder) {
    const auto& type = step.at("type").get_ref<const std::string&>();
    if (type == "ByteLevel") piece = from_byte_level(piece);
    if (type == "ByteFallback") piece = from_byte_fallback(piece);
    if (replaces_text(step)) replace_text(step, piece);
  }
  return piece;
}

// Unset where a step is not known here. Unicode's normal forms leave ASCII alone.
std::optional<std::string> normalize(std::string text, const std::vector<Json>& normalizer) {
  const auto is_ascii = [](unsigned char byte) { return byte < 0x80; };
  for (const Json& step : normalizer) {
    const auto& type = step.at("type").get_ref<const std::string&>();
    if (type == "Prepend") {
      text.insert(0, step.at("prepend").get<std::string>());
    } else if (replaces_text(step)) {
      replace_text(step, text);
    } else if (!type.starts_with("NF") || !std::ranges::all_of(text, is_ascii)) {
      return std::nullopt;
    }
  }
  return text;
}

std::vector<std::string> read_tokens(Json tokenizer, std::size_t vocab_size) {
  std::vector<Json> normalizer;
  std::vector<Json> decoder;
  add_steps(tokenizer["normalizer"], "normalizers", normalizer);
  add_steps(tokenizer["decoder"], "decoders", decoder);
  if (std::ranges::none_of(decoder, [](const Json& step) {
        return step.at("type") == "ByteLevel" || step.at("type") == "ByteFallback";
      })) {
    throw std::runtime_error("the tokenizer's decoder is neither byte-level nor byte-fallback");
  }

  std::vector<std::string> tokens(vocab_size);
  const auto set = [&](std::size_t id, std::string bytes) {
    if (id < vocab_size) tokens[id] = std::move(bytes);
  };
  for (const auto& [piece, id] : tokenizer.at("model").at("vocab").items()) {
    set(id, decode(piece, decoder));
  }
  // An added token is decoded like any other, and from its normalized text if it is matched so.
  for (const Json& added : tokenizer["added_tokens"]) {
    const std::string text = added.at("content");
    const auto piece = added.value("normalized", false) ? normalize(text, normalizer) : text;
    set(added.at("id"), added.at("special") ? "\xFF" + text : decode(piece.value_or(""), decoder));
  }
  return tokens;
}

}  // namespace

std::vector<std::string> read_vocabulary(std::string_view tokenizer_json, std::int32_t vocab_size) {
  try {
    return read_tokens(Json::parse(tokenizer_json), vocab_size);
  } catch (const Json::parse_error& error) {  // its text may quote bytes that are not UTF-8
    throw std::runtime_error(message("the tokenizer is not valid JSON, at byte ", error.byte));
  } catch (const Json::exception& error) {
    throw std::runtime_error(message("the tokenizer cannot be read: ", error.what()));
  }
}

}  // namespace trtstack
