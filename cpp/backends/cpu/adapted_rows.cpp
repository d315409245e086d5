#include "backends/cpu/adapted_rows.h"

#include <algorithm>
#include <array>

#include "backends/cpu/number_formats.h"
#include "support/arithmetic.h"

namespace trtstack::cpu {
namespace {

static_assert(kAdapterRankTile == kPanelRows && kAdapterOutputTile == 2 * kPanelRows);

constexpr int kMostRunRows = 24;  // so that a prompt's rows are shared among threads
constexpr int kShrunkRanks = 4 * kPanelRows;
constexpr std::ptrdiff_t kShrinkDistance = 2048;
// Of a part that has every other output of a piece, which may start within a panel.
constexpr int kMostAlternateOutputs = (kStreamedPanels / 2 + 1) * kPanelRows;

template <class T>
const T* array_of(const std::byte* adapter, std::int64_t offset) {
  return reinterpret_cast<const T*>(adapter + offset);
}

DataType element_of(const PackedPatch& patch) {
  return patch.is_float32 != 0 ? DataType::kFloat32 : DataType::kFloat16;
}

std::ptrdiff_t element_bytes(const PackedPatch& patch) { return patch.is_float32 != 0 ? 4 : 2; }

void write_panel_row(std::span<const float> values, float factor, bool in_float32,
                     std::byte* first) {
  const auto write = [&]<class Element>(Element* panel) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      panel[i * kPanelRows] = static_cast<Element>(values[i] * factor);
    }
  };
  in_float32 ? write(reinterpret_cast<float*>(first)) : write(reinterpret_cast<Float16*>(first));
}

}  // namespace

AdapterFormat adapter_format() {
  return {.panel_rows = kPanelRows, .keeps_float32 = true, .write_row = write_panel_row};
}

void AdaptedRows::start(const std::byte* adapters, std::size_t operation) {
  adapters_ = adapters;
  operation_ = operation;
  runs_.clear();
}

bool AdaptedRows::add(int row, AdapterPlace place, int matrix) {
  if (place == kNoAdapter) return false;
  const std::byte* adapter = adapters_ + place * kAdapterAlignment;
  const std::int64_t patches = array_of<std::int64_t>(adapter, 0)[operation_];
  if (patches == 0) return false;
  const PackedPatch* patch = array_of<PackedPatch>(adapter, patches) + matrix;
  if (patch->num_parts == 0) return false;
  Run* last = runs_.empty() ? nullptr : &runs_.back();
  if (last != nullptr && last->patch == patch && last->first_row + last->num_rows == row &&
      last->num_rows < kMostRunRows) {
    ++last->num_rows;
  } else {
    runs_.push_back({adapter, patch, row, 1, 0});
  }
  return true;
}

void AdaptedRows::make_room() {
  std::size_t count = 0;
  for (Run& run : runs_) {
    run.first_value = count;
    count += static_cast<std::size_t>(run.num_rows) * run.patch->num_ranks;
  }
  if (count > values_.size()) values_.resize(count);
}

void AdaptedRows::shrink(const float* inputs, int width) {
  make_room();
  items_.clear();
  for (const Run& run : runs_) {
    for (int rank = 0; rank < run.patch->num_ranks; rank += kShrunkRanks) {
      items_.push_back({&run, rank});
    }
  }
  pool_.for_ranges(static_cast<int>(items_.size()), 1, [&](int begin, int end, int) {
    for (const auto& [run, first_rank] : std::span(items_).subspan(begin, end - begin)) {
      const PackedPatch& patch = *run->patch;
      const int ranks = std::min(kShrunkRanks, patch.num_ranks - first_rank);
      float* t = values_.data() + run->first_value + first_rank;
      kernels_.multiply_floats(
          {.element = element_of(patch),
           .panels = run->adapter + patch.a + element_bytes(patch) * first_rank * width,
           .panel_stride = std::ptrdiff_t{kPanelRows} * width,
           .column_stride = kPanelRows,
           .num_panels = ranks / kPanelRows,
           .num_columns = width,
           .x = inputs + std::ptrdiff_t{run->first_row} * width,
           .x_stride = width,
           .num_rows = run->num_rows,
           .y = t,
           .y_stride = patch.num_ranks,
           .prefetch_distance = kShrinkDistance});
      for (int row = 0; row < run->num_rows; ++row, t += patch.num_ranks) {
        for (int i = 0; i < ranks; ++i) t[i] *= patch.scale;
      }
    }
  });
}

void AdaptedRows::look_up(const std::int32_t* tokens, int first_token, int width, float scale) {
  make_room();
  for (const Run& run : runs_) {
    const PackedPatch& patch = *run.patch;
    visit_float_type(element_of(patch), [&]<class Element>(Element) {
      const auto* a = array_of<Element>(run.adapter, patch.a);
      float* t = values_.data() + run.first_value;
      for (int row = run.first_row; row < run.first_row + run.num_rows; ++row) {
        const std::ptrdiff_t index = tokens[row] - first_token;
        for (std::ptrdiff_t rank = 0; rank < patch.num_ranks; ++rank) {
          const std::ptrdiff_t at =
              (rank / kPanelRows * width + index) * kPanelRows + rank % kPanelRows;
          *t++ = index >= 0 && index < width ? static_cast<float>(a[at]) * patch.scale * scale : 0;
        }
      }
    });
  }
}

void AdaptedRows::expand(const Piece& piece) const {
  const auto end_of = [](const Run& run) { return run.first_row + run.num_rows; };
  const int end_row = piece.first_row + piece.num_rows;
  for (auto run = std::ranges::upper_bound(runs_, piece.first_row, {}, end_of);
       run != runs_.end() && run->first_row < end_row; ++run) {
    Piece own = piece;
    own.first_row = std::max(piece.first_row, run->first_row);
    own.num_rows = std::min(end_row, end_of(*run)) - own.first_row;
    own.y += (own.first_row - piece.first_row) * piece.y_stride;
    // Adapters of one shape are laid out alike, so this is where the next run reads.
    const std::ptrdiff_t distance =
        (run + 1 == runs_.end() ? run : run + 1)->adapter - run->adapter;
    const PackedPatch& patch = *run->patch;
    for (const PackedPart& part :
         std::span(array_of<PackedPart>(run->adapter, patch.parts), patch.num_parts)) {
      expand(*run, part, own, distance);
    }
    if (patch.gains == 0) continue;
    const float* gains = array_of<float>(run->adapter, patch.gains) + own.first_output;
    for (int row = 0; row < own.num_rows; ++row) {
      for (int i = 0; i < own.num_outputs; ++i) own.y[row * own.y_stride + i] *= gains[i];
    }
  }
}

void AdaptedRows::expand(const Run& run, const PackedPart& part, const Piece& piece,
                         std::ptrdiff_t prefetch_distance) const {
  const int first = std::max(piece.first_output, part.first_output);
  const int end = std::min(piece.first_output + piece.num_outputs, part.end_output);
  if (first >= end) return;
  const PackedPatch& patch = *run.patch;
  const int first_stored = (first - part.first_output) / part.step;  // row of B
  const int count = (end - first) / part.step;
  const int skipped = first_stored % kPanelRows;
  float* y = piece.y + (first - piece.first_output) + part.parity;
  alignas(64) std::array<float, std::size_t{kMostRunRows} * kMostAlternateOutputs> alternate;
  const bool in_place = part.step == 1;
  kernels_.multiply_floats(
      {.element = element_of(patch),
       .panels =
           run.adapter + part.b + element_bytes(patch) * (first_stored - skipped) * part.num_ranks,
       .panel_stride = std::ptrdiff_t{kPanelRows} * part.num_ranks,
       .column_stride = kPanelRows,
       .num_panels = ceil_div(skipped + count, kPanelRows),
       .num_columns = part.num_ranks,
       .x = values_.data() + run.first_value + part.first_rank +
            std::ptrdiff_t{piece.first_row - run.first_row} * patch.num_ranks,
       .x_stride = patch.num_ranks,
       .num_rows = piece.num_rows,
       .y = in_place ? y : alternate.data(),
       .y_stride = in_place ? piece.y_stride : kMostAlternateOutputs,
       .accumulate = in_place,
       .prefetch_distance = prefetch_distance});
  for (int row = 0; !in_place && row < piece.num_rows; ++row, y += piece.y_stride) {
    const float* sums = alternate.data() + row * kMostAlternateOutputs + skipped;
    for (std::ptrdiff_t i = 0; i < count; ++i) y[2 * i] += sums[i];
  }
}

}  // namespace trtstack::cpu
