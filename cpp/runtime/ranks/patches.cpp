#include "runtime/ranks/patches.h"

#include <algorithm>

namespace trtstack {
namespace {

struct Tap {
  int index = 0;
  float weight = 0;
};

// The two entries of a table's side around patch `index` of `count`.
std::array<Tap, 2> taps_around(int index, int count, int side) {
  const float place = static_cast<float>(index) * static_cast<float>(side - 1) /
                      static_cast<float>(std::max(count - 1, 1));
  const int low = std::min(static_cast<int>(place), side - 1);
  const float beyond = place - static_cast<float>(low);
  return {{{low, 1 - beyond}, {std::min(low + 1, side - 1), beyond}}};
}

void add_position(const Tower& tower, std::span<const float> table, const Image& image, int row,
                  int column, std::span<float> sums) {
  const int side = tower.table_side;
  const auto add = [&](std::size_t entry, float weight) {
    if (weight == 0) return;
    const float* from = &table[entry * sums.size()];
    for (float& sum : sums) sum += weight * *from++;
  };
  if (tower.table_kind == PositionTable::kAxes) {
    add(column, 1);
    add(side + row, 1);
    return;
  }
  for (const Tap& y : taps_around(row, image.height / tower.patch_size, side)) {
    for (const Tap& x : taps_around(column, image.width / tower.patch_size, side)) {
      add(std::size_t{1} * y.index * side + x.index, y.weight * x.weight);
    }
  }
}

void write_pixels(const Tower& tower, const Image& image, std::size_t row, std::size_t column,
                  float* to) {
  const std::size_t size = tower.patch_size;
  for (std::size_t y = row * size; y < (row + 1) * size; ++y) {
    const std::uint8_t* from = &image.pixels[(y * image.width + column * size) * Tower::kChannels];
    for (std::size_t i = 0; i < size * Tower::kChannels; ++i) {
      const std::size_t channel = i % Tower::kChannels;
      *to++ =
          static_cast<float>(from[i]) * tower.pixel_scales[channel] + tower.pixel_offsets[channel];
    }
  }
}

}  // namespace

Batch batch_of_patches(const Plan& plan, std::span<const float> table, const Image& image) {
  const Tower& tower = plan.tower.value();
  const int merge = tower.merge_size;
  const int columns = image.width / (tower.patch_size * merge);
  const int tokens = columns * (image.height / (tower.patch_size * merge));
  const int patches = tokens * tower.patches_per_token();
  const std::size_t width = plan.image_width;
  const auto rows = std::make_shared<std::vector<float>>(patches * width);

  Batch batch{.tokens = Tokens(patches),
              .slices = {{0, patches}},
              .image_runs = {{0, patches, {rows, rows->data()}}},
              .output_rows = std::vector<std::int32_t>(tokens)};
  for (int patch = 0; patch < patches; ++patch) {
    const int token = patch / tower.patches_per_token();
    const int row = token / columns * merge + patch / merge % merge;
    const int column = token % columns * merge + patch % merge;
    const std::span own = std::span(*rows).subspan(patch * width, width);
    write_pixels(tower, image, row, column, own.data());
    add_position(tower, table, image, row, column, own.subspan(tower.pixel_width));
    batch.rope_positions.push_back({0, row, column});
  }
  return batch;
}

}  // namespace trtstack
