// How an operation describes itself to c_api.h. Each has a contract.cpp beside its kernel.
#pragma once

#include <cstring>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "support/message.h"
#include "tensorrt/c_api.h"

namespace trtstack::tensorrt {

inline constexpr std::int64_t kAnyRows = -1;

template <class... Parts>
void require(bool holds, const Parts&... fault) {
  if (!holds) throw std::invalid_argument(message(fault...));
}

// Reads fields that are known to be as their contract declares them.
class Fields {
 public:
  explicit Fields(std::span<const TrtstackField> fields) : fields_(fields) {}

  std::int32_t integer(std::string_view name) const { return get<std::int32_t>(name); }
  float number(std::string_view name) const { return get<float>(name); }

  std::int32_t in_range(std::string_view name, std::int32_t least, std::int32_t most) const {
    const std::int32_t value = integer(name);
    require(value >= least && value <= most, "'", name, "' is ", value, ", not from ", least,
            " to ", most);
    return value;
  }
  std::int32_t multiple_of(std::string_view name, std::int32_t step) const {
    const std::int32_t value = in_range(name, step, 1 << 24);
    require(value % step == 0, "'", name, "' is ", value, ", not a multiple of ", step);
    return value;
  }
  bool flag(std::string_view name) const { return in_range(name, 0, 1) == 1; }
  // The activations' type, which the flag "bfloat16" chooses.
  std::int32_t half_type() const { return flag("bfloat16") ? TRTSTACK_BFLOAT16 : TRTSTACK_FLOAT16; }

 private:
  template <class T>
  T get(std::string_view name) const {
    for (const TrtstackField& field : fields_) {
      if (field.name != name) continue;
      T value;
      std::memcpy(&value, field.data, sizeof value);
      return value;
    }
    throw std::logic_error(message("the field '", name, "' is not declared"));
  }

  std::span<const TrtstackField> fields_;
};

constexpr TrtstackField integer_field(const char* name) {
  return {name, nullptr, TRTSTACK_FIELD_INT32, 1};
}
constexpr TrtstackField number_field(const char* name) {
  return {name, nullptr, TRTSTACK_FIELD_FLOAT32, 1};
}

constexpr TrtstackTensor vector(const char* name, std::int32_t type, std::int64_t rows) {
  return {name, type, {1, rows, 0}, -1};
}
constexpr TrtstackTensor matrix(const char* name, std::int32_t type, std::int64_t rows,
                                std::int64_t width) {
  return {name, type, {2, rows, width}, -1};
}
// A matrix with as many rows as another input.
constexpr TrtstackTensor rows_like(std::int32_t input, const char* name, std::int32_t type,
                                   std::int64_t width) {
  return {name, type, {2, kAnyRows, width}, input};
}
// Packed weights and KV blocks travel as int32 words, which TensorRT leaves as they are.
constexpr TrtstackTensor packed(const char* name, std::int64_t rows, std::int64_t row_bytes) {
  return matrix(name, TRTSTACK_INT32, rows, row_bytes / 4);
}

struct Tensors {
  std::vector<TrtstackTensor> inputs;
  std::vector<TrtstackTensor> outputs;
  std::size_t workspace_bytes = 0;
};

struct Contract {
  const char* operation;
  std::span<const TrtstackField> fields;
  // Throws std::invalid_argument for fields that the kernel cannot take.
  Tensors (*describe)(const Fields& fields);
  // So many of the last fields are zero when left out, as they are by engines that predate them.
  std::size_t num_optional_fields = 0;
};

extern const Contract kPagedAttentionContract;
extern const Contract kRopeTableContract;
extern const Contract kWeightOnlyGemmContract;
extern const Contract kEmbeddingContract;
extern const Contract kQkNormContract;
extern const Contract kExpertsContract;
extern const Contract kAllReduceContract;

}  // namespace trtstack::tensorrt
