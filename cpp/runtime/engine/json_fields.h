// Reading an engine's JSON. Every error is a std::runtime_error that names the field.
#pragma once

#include <cstdint>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "support/message.h"

namespace trtstack {

using Json = nlohmann::json;

inline Json parse_json(std::span<const std::byte> bytes) {
  const auto* text = reinterpret_cast<const char*>(bytes.data());
  Json json = Json::parse(text, text + bytes.size(), nullptr, /*allow_exceptions=*/false);
  if (json.is_discarded()) throw std::runtime_error("its JSON is malformed");
  return json;
}

// Null when the field is absent or null.
inline const Json* find_field(const Json& object, const std::string& key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

inline const Json& field(const Json& object, const std::string& key) {
  const Json* found = find_field(object, key);
  if (found == nullptr) throw std::runtime_error(message("'", key, "' is missing"));
  return *found;
}

// Integers in an engine are never negative.
template <class T>
T as(const Json& value, const std::string& key) {
  const auto require = [&](bool holds, const auto&... kind) {
    if (!holds) throw std::runtime_error(message("'", key, "' must be ", kind...));
  };
  if constexpr (std::is_same_v<T, bool>) {
    require(value.is_boolean(), "true or false");
  } else if constexpr (std::is_integral_v<T>) {
    constexpr auto kMax = static_cast<std::uint64_t>(std::numeric_limits<T>::max());
    require(value.is_number_unsigned() && value.get<std::uint64_t>() <= kMax,
            "an integer from 0 to ", kMax);
  } else if constexpr (std::is_floating_point_v<T>) {
    require(value.is_number() && std::abs(value.get<double>()) <= std::numeric_limits<T>::max(),
            "a finite number");
  } else {
    require(value.is_string(), "a string");
  }
  return value.get<T>();
}

template <class T>
T get(const Json& object, const std::string& key) {
  return as<T>(field(object, key), key);
}

template <class T>
std::optional<T> get_optional(const Json& object, const std::string& key) {
  if (find_field(object, key) == nullptr) return std::nullopt;
  return get<T>(object, key);
}

}  // namespace trtstack
