// For an operation's check(), which covers every shape that a kernel trusts. Weights, and the
// places of constants and values, have been checked before. A fault is a std::runtime_error.
#pragma once

#include <span>
#include <stdexcept>

#include "runtime/engine/operands.h"
#include "support/message.h"

namespace trtstack {

// Far above any real model, and low enough that no product of sizes overflows.
inline constexpr std::int32_t kMaxWidth = 1U << 24U;
inline constexpr std::int32_t kMaxLayersOrHeads = 1U << 12U;
// Of a convolution's width, and of a recurrent head's keys and values.
inline constexpr std::int32_t kStateMultiple = 16;

// What an operation is checked against. See Plan.
struct PlanSizes {
  std::int32_t vocab_size = 0;
  std::int32_t world_size = 1;
  std::optional<std::int32_t> max_short_length;
  std::span<const KvGroup> kv_groups;
  std::size_t state_bytes = 0;
  std::int32_t image_width = 0;
  std::int32_t rows_per_output = 1;
};

template <class... Parts>
void require(bool holds, const Parts&... fault) {
  if (!holds) throw std::runtime_error(message(fault...));
}

inline void check_range(std::string_view name, std::int32_t number, std::int32_t most) {
  require(number >= 1 && number <= most, "'", name, "' is ", number, ", not from 1 to ", most);
}

inline void check_array(std::string_view name, const std::optional<Constant>& array, DataType dtype,
                        std::size_t count) {
  require(!array || (array->dtype == dtype && array->size == bytes_of(dtype, count)), "'", name,
          "' must hold ", count, " ", name_of(dtype), " values");
}

inline void check_shape(std::string_view name, const std::optional<Value>& value, Rows rows,
                        std::int32_t width) {
  if (!value) return;
  require(value->rows == rows, "'", name, "' has the wrong kind of rows");
  require(value->width == width, "'", name, "' is ", value->width, " wide, not ", width);
}

// An operation's part of a state slot: `count` floats from byte `offset` on.
inline void check_state(const PlanSizes& plan, std::size_t offset, std::size_t count) {
  require(offset % kAlignment == 0, "'state_offset' is not aligned to ", kAlignment, " bytes");
  require(offset <= plan.state_bytes && count <= (plan.state_bytes - offset) / sizeof(float),
          "its state lies outside the plan's 'state_bytes'");
}

}  // namespace trtstack
