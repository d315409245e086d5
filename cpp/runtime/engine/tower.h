// What a vision tower's plan says of its input and its result. It runs on one image at a time, with
// a row for each patch: its pixels, then its position's embedding. The patches of one token are
// consecutive, and both those and the tokens are in reading order.
#pragma once

#include <vector>

#include "runtime/engine/checks.h"

namespace trtstack {

enum class PositionTable : std::uint8_t {
  kGrid,  // [side, side]: stretched over the image, corner to corner, and read bilinearly
  kAxes,  // [2, side]: a column's row of the first part, plus a row's of the second
};
constexpr auto names_of(PositionTable /*tag*/) { return std::array{"grid", "axes"}; }

struct Tower {
  static constexpr std::int32_t kChannels = 3;

  std::int32_t patch_size = 0;      // pixels along a side
  std::int32_t merge_size = 0;      // patches along a token's side
  std::int32_t max_tokens = 0;      // of one image
  std::int32_t token = 0;           // that the decoder takes an image's tokens to be
  std::int32_t pixel_width = 0;     // [y, x, channel], then zeros
  std::vector<float> pixel_scales;  // [channel]: a byte b becomes b * scale + offset
  std::vector<float> pixel_offsets;
  PositionTable table_kind = PositionTable::kGrid;
  std::int32_t table_side = 0;
  Constant table;  // float32

  std::int32_t patches_per_token() const { return merge_size * merge_size; }
  std::size_t table_rows() const {
    return std::size_t{1} * table_side * (table_kind == PositionTable::kGrid ? table_side : 2);
  }

  static void fields(auto& tower, auto&& field) {
    field("patch_size", tower.patch_size);
    field("merge_size", tower.merge_size);
    field("max_tokens", tower.max_tokens);
    field("token", tower.token);
    field("pixel_width", tower.pixel_width);
    field("pixel_scales", tower.pixel_scales);
    field("pixel_offsets", tower.pixel_offsets);
    field("table_kind", tower.table_kind);
    field("table_side", tower.table_side);
    field("table", tower.table);
  }

  void check() const {
    constexpr std::int32_t kMaxPatches = 1U << 18U;
    check_range("patch_size", patch_size, 64);
    check_range("merge_size", merge_size, 16);
    check_range("max_tokens", max_tokens, kMaxPatches / patches_per_token());
    check_range("table_side", table_side, 1U << 16U);
    require(pixel_width >= kChannels * patch_size * patch_size, "'pixel_width' holds no patch");
    require(pixel_scales.size() == kChannels && pixel_offsets.size() == kChannels,
            "each of three channels needs a scale and an offset");
  }
};

}  // namespace trtstack
