#include "backends/cpu/adapted_rows.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backends/cpu/number_formats.h"
#include "support/arithmetic.h"

namespace trtstack::cpu {
namespace {

static_assert(kAdapterRankTile == kPanelRows && kAdapterOutputTile == 2 * kPanelRows);

constexpr int kMostRunRows = 24;       // so that a prompt's rows are shared among threads
constexpr int kMostStreamingRows = 4;  // of a run that waits on memory, not on arithmetic
constexpr int kShrunkRanks = 4 * kPanelRows;
constexpr std::ptrdiff_t kShrinkDistance = 2048;
// Of outputs in a piece, which may start within a tile.
constexpr int kMostPairs = (kStreamedPanels / 2 + 1) * kPanelRows;

template <class T>
const T* array_of(const std::byte* adapter, std::int64_t offset) {
  return reinterpret_cast<const T*>(adapter + offset);
}

template <class Integer>
Integer halved_if(bool halves, Integer count) {
  return halves ? count / 2 : count;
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
    runs_.push_back({adapter, patch, row, 1});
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

void AdaptedRows::find_next_factors() {
  const auto next = std::ranges::upper_bound(linears_, operation_, {}, &Linear::operation);
  if (next == linears_.end()) return;
  for (Run& run : runs_) {
    const std::int64_t offset = array_of<std::int64_t>(run.adapter, 0)[next->operation];
    if (offset == 0 || run.num_rows > kMostStreamingRows) continue;
    const PackedPatch& patch = *array_of<PackedPatch>(run.adapter, offset);
    run.next_a = {run.adapter + patch.a,
                  static_cast<std::size_t>(element_bytes(patch) * patch.num_ranks * next->width)};
  }
}

std::span<const AdaptedRows::Run> AdaptedRows::runs_of(const Piece& piece) const {
  const auto end_of = [](const Run& run) { return run.first_row + run.num_rows; };
  return {std::ranges::upper_bound(runs_, piece.first_row, {}, end_of),
          std::ranges::lower_bound(runs_, piece.first_row + piece.num_rows, {}, &Run::first_row)};
}

int AdaptedRows::list_upcoming(const Piece& piece, int all_outputs, Addresses& addresses) const {
  std::uintptr_t* listed = addresses.data();
  const auto list = [&](const std::byte* array, std::ptrdiff_t first, std::ptrdiff_t end) {
    for (; first < end && listed != addresses.data() + addresses.size(); first += kUpcomingBytes) {
      *listed++ = reinterpret_cast<std::uintptr_t>(array + first);
    }
  };
  const std::span<const Run> runs = runs_of(piece);
  const int end_output = piece.first_output + piece.num_outputs;
  std::ptrdiff_t all_bytes = 0;
  for (const Run& run : runs) all_bytes += std::ssize(run.next_a);
  // Shrinking gives each thread whole runs, in their order, as this product gives it outputs.
  const auto share_before = [&](int output) {
    return round_up(all_bytes * output / all_outputs, std::ptrdiff_t{kUpcomingBytes});
  };
  std::ptrdiff_t share = share_before(piece.first_output);
  std::ptrdiff_t share_end = share_before(end_output);
  for (const Run& run : runs) {
    const std::ptrdiff_t size = std::ssize(run.next_a);
    if (run.num_rows > kMostStreamingRows) continue;
    for (const PackedPart& part :
         std::span(array_of<PackedPart>(run.adapter, run.patch->parts), run.patch->num_parts)) {
      const auto offset_of = [&](int output) {
        return halved_if(part.step != 1, element_bytes(*run.patch) * part.num_ranks) *
               (std::clamp(output, part.first_output, part.end_output) - part.first_output);
      };
      list(run.adapter + part.b, offset_of(piece.first_output), offset_of(end_output));
    }
    list(run.next_a.data(), std::max(share, std::ptrdiff_t{0}), std::min(share_end, size));
    share -= size;
    share_end -= size;
  }
  return static_cast<int>(listed - addresses.data());
}

void AdaptedRows::shrink(const float* inputs, int width) {
  make_room();
  find_next_factors();
  items_.clear();
  lone_rows_.clear();
  const DataType element = element_of(*runs_.front().patch);
  for (const Run& run : runs_) {
    const PackedPatch& patch = *run.patch;
    const bool is_lone = run.num_rows == 1 && element_of(patch) == element;
    for (int rank = 0; rank < patch.num_ranks; rank += is_lone ? kPanelRows : kShrunkRanks) {
      if (is_lone) {
        lone_rows_.push_back({run.adapter + patch.a + element_bytes(patch) * rank * width,
                              inputs + std::ptrdiff_t{run.first_row} * width,
                              values_.data() + run.first_value + rank, patch.scale});
      } else {
        items_.push_back({&run, rank});
      }
    }
  }
  const auto num_lone_rows = static_cast<int>(lone_rows_.size());
  const int num_groups = ceil_div(num_lone_rows, kMaxLoneRows);
  pool_.for_ranges(num_groups + static_cast<int>(items_.size()), 1, [&](int begin, int end, int) {
    for (int item = begin; item < end; ++item) {
      if (const int first = item * kMaxLoneRows; item < num_groups) {
        kernels_.multiply_lone_rows(
            {element, &lone_rows_[first], std::min(kMaxLoneRows, num_lone_rows - first), width});
      } else {
        shrink(items_[item - num_groups], inputs, width);
      }
    }
  });
}

void AdaptedRows::shrink(const ShrinkItem& item, const float* inputs, int width) {
  const auto& [run, first_rank] = item;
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
  const int end_row = piece.first_row + piece.num_rows;
  const std::span<const Run> runs = runs_of(piece);
  for (auto run = runs.begin(); run != runs.end(); ++run) {
    Piece own = piece;
    own.first_row = std::max(piece.first_row, run->first_row);
    own.num_rows = std::min(end_row, run->first_row + run->num_rows) - own.first_row;
    own.y += (own.first_row - piece.first_row) * piece.y_stride;
    // Adapters of one shape are laid out alike, so this is where the next run reads.
    const std::ptrdiff_t distance = (run + 1 == runs.end() ? run : run + 1)->adapter - run->adapter;
    const PackedPatch& patch = *run->patch;
    expand(*run, own, distance);
    if (patch.gains == 0) continue;
    const float* gains = array_of<float>(run->adapter, patch.gains) + own.first_output;
    for (int row = 0; row < own.num_rows; ++row) {
      for (int i = 0; i < own.num_outputs; ++i) own.y[row * own.y_stride + i] *= gains[i];
    }
  }
}

void AdaptedRows::expand(const Run& run, const Piece& piece,
                         std::ptrdiff_t prefetch_distance) const {
  const PackedPatch& patch = *run.patch;
  // The sums of parts that have every other output: [row, parity, pair], from a tile's start on.
  alignas(64) std::array<float, std::size_t{kMostRunRows} * 2 * kMostPairs> alternate;
  const int tile_start = piece.first_output - piece.first_output % kAdapterOutputTile;
  bool alternates = false;
  for (const PackedPart& part :
       std::span(array_of<PackedPart>(run.adapter, patch.parts), patch.num_parts)) {
    const bool in_place = part.step == 1;
    const int first = std::max(in_place ? piece.first_output : tile_start, part.first_output);
    const int end = std::min(piece.first_output + piece.num_outputs, part.end_output);
    if (first >= end) continue;
    if (!in_place && !std::exchange(alternates, true)) {
      std::fill_n(alternate.data(), piece.num_rows * 2 * kMostPairs, 0.0F);
    }
    kernels_.multiply_floats(
        {.element = element_of(patch),
         .panels = run.adapter + part.b +
                   element_bytes(patch) * halved_if(!in_place, first - part.first_output) *
                       part.num_ranks,
         .panel_stride = std::ptrdiff_t{kPanelRows} * part.num_ranks,
         .column_stride = kPanelRows,
         .num_panels = ceil_div(halved_if(!in_place, end - first), kPanelRows),
         .num_columns = part.num_ranks,
         .x = values_.data() + run.first_value + part.first_rank +
              std::ptrdiff_t{piece.first_row - run.first_row} * patch.num_ranks,
         .x_stride = patch.num_ranks,
         .num_rows = piece.num_rows,
         .y = in_place ? piece.y + (first - piece.first_output)
                       : &alternate[part.parity * kMostPairs + (first - tile_start) / 2],
         .y_stride = in_place ? piece.y_stride : 2 * kMostPairs,
         .accumulate = true,
         .prefetch_distance = prefetch_distance});
  }
  for (std::ptrdiff_t row = 0; alternates && row < piece.num_rows; ++row) {
    const float* evens = &alternate[row * 2 * kMostPairs + (piece.first_output - tile_start) / 2];
    float* y = piece.y + row * piece.y_stride;
    for (std::ptrdiff_t i = 0; i < piece.num_outputs / 2; ++i) {
      y[2 * i] += evens[i];
      y[2 * i + 1] += evens[kMostPairs + i];
    }
  }
}

}  // namespace trtstack::cpu
