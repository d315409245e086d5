// Plans a step on the device, for rows whose positions the host does not know. Each row is appended
// to the cache, and then decoded as if it were a sequence of its own.
#include <algorithm>

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/ptx.cuh"
#include "paged_attention/planner.h"

namespace trtstack::cuda::attention {
namespace {

constexpr int kPlanningThreads = 128;

struct RowLayout {
  int window;
  bool chunked;
  int tokens_per_block;
  int longest_item;  // in positions; a longer context is split
  int slots_each;    // that a row may use
  // In words:
  int sharing_offset;  // 0 without sharing layers
  int arrivals_offset;
  int appends_offset;
};

__device__ __forceinline__ void store_item(const RowLayout& layout, std::int32_t* list, int index,
                                           DecodeItem item) {
  reinterpret_cast<DecodeItem*>(list + kWordsOf<WorkListHeader>)[index] = item;
  if (layout.sharing_offset == 0) return;
  item.position = max(item.position, item.end);
  reinterpret_cast<DecodeItem*>(list + layout.sharing_offset + kWordsOf<WorkListHeader>)[index] =
      item;
}

// The rows' first parts, which are the long ones, lead the list.
__device__ __forceinline__ void plan_row(const DeviceRows& rows, const RowLayout& layout, int row,
                                         int& num_items) {
  int position = rows.positions[row];
  int first_block = rows.tables[row];
  if (layout.chunked) {
    first_block += (position - position % layout.window) / layout.tokens_per_block;
    position %= layout.window;
  }
  reinterpret_cast<PrefillItem*>(rows.work_list + layout.appends_offset)[row] = {row, 1, position,
                                                                                 first_block};
  const int begin = layout.window > 0 ? max(0, position + 1 - layout.window) : 0;
  int end = position + 1;
  if (rows.block_size > 0 && row < rows.num_real) {  // so it finds its own token in the cache
    position = end = position + rows.block_size - row % rows.block_size;
  }
  int later_parts = 0;
  if (end - begin > layout.longest_item) {
    const int first_later = max(segment_of(begin) + 1, segment_of(begin + layout.longest_item));
    later_parts = min(segment_of(end - 1) + 1 - first_later, max(layout.slots_each - 1, 0));
  }
  const int first_end =
      later_parts > 0 ? segment_begin(segment_of(end - 1) + 1 - later_parts) : end;
  DecodeItem item{row,       position, first_block,     begin,
                  first_end, 0,        later_parts + 1, row * layout.slots_each};
  store_item(layout, rows.work_list, row, item);
  const int first_index = later_parts > 0 ? atomicAdd(&num_items, later_parts) : 0;
  for (item.part = 1; item.part <= later_parts; ++item.part) {
    item.begin = item.end;
    item.end = min(segment_end(item.begin), end);
    store_item(layout, rows.work_list, first_index + item.part - 1, item);
  }
}

// One block.
__global__ void plan_rows_kernel(const DeviceRows rows, const RowLayout layout) {
  wait_for_previous_kernel();
  int& num_items = *shared_memory<int>();
  if (threadIdx.x == 0) num_items = rows.count;
  __syncthreads();
  for (int row = static_cast<int>(threadIdx.x); row < rows.count; row += kPlanningThreads) {
    plan_row(rows, layout, row, num_items);
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  const auto store_header = [&](int offset) {
    *reinterpret_cast<WorkListHeader*>(rows.work_list + offset) = {
        num_items, layout.arrivals_offset - offset, 0, 0};
  };
  store_header(0);
  store_header(layout.sharing_offset);
}

}  // namespace

AttentionStep Planner::step_of_rows(int count) const {
  const int words = (config_.has_sharing_layers ? 2 : 1) * sharing_offset(count) +
                    (max_slots_ / 2 + 1) * num_packs() + count * kWordsOf<PrefillItem>;
  return {.work_list_words = static_cast<std::size_t>(words),
          .num_decodes = count,
          .num_append_items = count};
}

void Planner::plan_rows(const DeviceRows& rows, cudaStream_t stream) const {
  const std::int64_t positions =
      config_.window > 0 ? std::min(rows.most_positions, std::int64_t{rows.count} * config_.window)
                         : rows.most_positions;
  const int list_words = sharing_offset(rows.count);
  const RowLayout layout{
      .window = config_.window,
      .chunked = config_.chunked,
      .tokens_per_block = config_.tokens_per_block,
      .longest_item = static_cast<int>(std::min<std::int64_t>(
          1 + positions * num_packs() / decode_blocks_, config_.max_seq_len)),
      .slots_each = max_slots_ / rows.count,
      .sharing_offset = config_.has_sharing_layers ? list_words : 0,
      .arrivals_offset = (config_.has_sharing_layers ? 2 : 1) * list_words,
      .appends_offset = static_cast<int>(step_of_rows(rows.count).work_list_words) -
                        rows.count * kWordsOf<PrefillItem>};
  launch(plan_rows_kernel, {dim3(1), dim3(kPlanningThreads), sizeof(int)}, stream, rows, layout);
  // Being no kernel, this also keeps the kernels after it from starting before the list is whole.
  cuda::check(cudaMemsetAsync(
                  rows.work_list + layout.arrivals_offset, 0,
                  sizeof(std::int32_t) * (layout.appends_offset - layout.arrivals_offset), stream),
              "clearing attention's counters");
}

}  // namespace trtstack::cuda::attention
