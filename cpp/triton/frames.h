// A frame is a list of byte strings, each after its size. python/trtstack/triton/link.py lists
// them.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace trtstack::triton {

using Parts = std::vector<std::string_view>;

inline void append_size(std::string& frame, uint64_t size) {
  frame.append(reinterpret_cast<const char*>(&size), sizeof size);
}

inline void append_part(std::string& frame, std::string_view part) {
  append_size(frame, part.size());
  frame += part;
}

// Takes the first part off `bytes`, if all of it is there.
inline std::optional<std::string_view> take_part(std::string_view& bytes) {
  uint64_t size = 0;
  if (bytes.size() < sizeof size) return {};
  std::memcpy(&size, bytes.data(), sizeof size);
  if (bytes.size() - sizeof size < size) return {};
  const std::string_view part = bytes.substr(sizeof size, size);
  bytes.remove_prefix(sizeof size + size);
  return part;
}

inline Parts parts_of(std::string_view frame) {
  Parts parts;
  while (const auto part = take_part(frame)) parts.push_back(*part);
  return parts;
}

}  // namespace trtstack::triton
