// Each part of a plan lists its stored fields once, in
//   static void fields(auto& self, auto&& field) { field("name", self.member); ... }
// Reading, liveness and the generic checks all visit that list. A member is a number, a string, an
// enum with names_of(), another such part, or an optional or a vector of these.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>
#include <vector>

namespace trtstack {

// A field's third argument.
enum FieldUse : std::uint8_t {
  kPlain,      // must be stored, unless it is a std::optional
  kDefaulted,  // keeps its initial value if it is not stored
  kWritten,    // a value that the operation writes
};

// Stands for the member of a field that is stored only for Python to read.
inline constexpr struct Descriptive {
} kDescriptive;

template <class T, template <class...> class Template>
inline constexpr bool kIsA = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool kIsA<Template<Arguments...>, Template> = true;

template <class T>
concept HasFields = requires(T& part) { T::fields(part, nullptr); };

// Calls visit(found, use) for each Wanted in `part`, at any depth, in the order listed.
template <class Wanted, class Part>
void for_each_field(Part& part, const auto& visit, FieldUse use = kPlain) {
  using Type = std::remove_const_t<Part>;
  if constexpr (std::same_as<Type, Wanted>) {
    visit(part, use);
  } else if constexpr (kIsA<Type, std::optional>) {
    if (part) for_each_field<Wanted>(*part, visit, use);
  } else if constexpr (kIsA<Type, std::vector>) {
    for (auto& each : part) for_each_field<Wanted>(each, visit, use);
  } else if constexpr (HasFields<Type>) {
    Type::fields(part, [&](std::string_view /*name*/, auto& field, FieldUse own = kPlain) {
      for_each_field<Wanted>(field, visit, own);
    });
  }
}

}  // namespace trtstack
