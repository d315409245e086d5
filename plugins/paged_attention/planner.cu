#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "common/numeric.cuh"
#include "paged_attention/kernels.h"
#include "paged_attention/planner.h"

namespace trtstack::cuda::attention {
namespace {

constexpr std::size_t kSlotBudgetBytes = std::size_t{16} << 20U;

std::size_t slot_bytes(const AttentionConfig& config) {
  return sizeof(float) * config.num_heads * (config.head_size + kSlotExtraFloats);
}

// Such as a token and the guesses that speculation checks with it.
bool is_short(const AttentionSlice& slice) {
  constexpr int kMostTokens = 16;
  return slice.num_tokens > 1 && slice.num_tokens <= kMostTokens;
}

int end_of(const AttentionSlice& slice) { return slice.start_position + slice.num_tokens; }

// Returns the word after the last.
template <typename Item>
std::int32_t* append(std::int32_t* words, std::span<const Item> items) {
  if (!items.empty()) std::memcpy(words, items.data(), items.size_bytes());
  return words + items.size() * kWordsOf<Item>;
}

}  // namespace

Planner::Planner(const AttentionConfig& config, int decode_blocks, int prefill_blocks,
                 int lookahead)
    : config_(config),
      decode_blocks_(decode_blocks),
      prefill_blocks_(prefill_blocks),
      lookahead_(lookahead),
      packs_per_group_(ceil_div(config.num_heads / config.num_kv_heads, kMaxPackHeads)),
      pack_heads_(ceil_div(config.num_heads / config.num_kv_heads, packs_per_group_)),
      prefill_item_tokens_(prefill_rows(config.head_size) / pack_heads_),
      max_parts_(count_segments(0, config.max_seq_len)),
      max_decodes_(config.max_sequences) {
  // The rule in divide() keeps the split slices' tokens below this.
  if (config.split_short_slices) {
    max_decodes_ += std::min(config.max_tokens, prefill_blocks / num_packs());
  }
  if (lookahead > 0) max_decodes_ += config.max_tokens;
  // No segment is shorter than the first, and a window may reach into one more.
  if (config.window > 0) {
    max_parts_ = std::min(max_parts_, count_segments(0, config.window + lookahead) + 1);
  }
  const auto affordable = static_cast<std::int64_t>(kSlotBudgetBytes / slot_bytes(config));
  max_slots_ = static_cast<int>(
      std::clamp<std::int64_t>(affordable, max_parts_, std::int64_t{max_parts_} * max_decodes_));
  decodes_.reserve(max_decodes_);
  decode_items_.reserve(max_decodes_ + max_slots_);
  append_items_.reserve(max_decodes_ - config.max_sequences);
  prefill_items_.reserve(max_prefill_items());
}

int Planner::max_prefill_items() const {
  if (lookahead_ > 0) return config_.max_tokens;
  const int cuts =
      config_.chunked ? config_.max_tokens / config_.window + config_.max_sequences : 0;
  return config_.max_tokens / prefill_item_tokens_ + config_.max_sequences + cuts;
}

int Planner::sharing_offset(int num_decodes) const {
  const auto items =
      std::min<std::int64_t>(std::int64_t{num_decodes} * max_parts_, num_decodes + max_slots_);
  return kWordsOf<WorkListHeader> + kWordsOf<DecodeItem> * static_cast<int>(items);
}

std::size_t Planner::max_words() const {
  const std::size_t decode_words =
      kWordsOf<WorkListHeader> + std::size_t{kWordsOf<DecodeItem>} * (max_decodes_ + max_slots_);
  return (config_.has_sharing_layers ? 2 : 1) * decode_words +
         static_cast<std::size_t>(max_slots_ / 2) * num_packs() +
         std::size_t{kWordsOf<PrefillItem>} * max_prefill_items();
}

std::size_t Planner::workspace_bytes() const {
  const std::size_t parked =
      sizeof(float) * parked_floats(config_.head_size) * prefill_grid(max_prefill_items());
  return std::max(parked, max_slots_ * slot_bytes(config_));
}

int Planner::decode_grid(int num_decodes) const {
  const std::int64_t most_work = std::int64_t{num_decodes} * max_parts_ * num_packs();
  return static_cast<int>(std::min<std::int64_t>(decode_blocks_, most_work));
}

int Planner::prefill_grid(int num_items) const {
  return std::min(prefill_blocks_, num_items * num_packs());
}

int Planner::window_begin(int position) const {
  if (config_.chunked) return position - position % config_.window;
  return config_.window > 0 ? std::max(0, position + 1 - config_.window) : 0;
}

// To the kernels, each chunk is a sequence of its own. This is the slice's part in its first one.
AttentionSlice Planner::within_chunk(AttentionSlice slice) const {
  if (!config_.chunked) return slice;
  const int begin = window_begin(slice.start_position);
  slice.start_position -= begin;
  slice.first_block += begin / config_.tokens_per_block;
  slice.num_tokens = std::min(slice.num_tokens, config_.window - slice.start_position);
  return slice;
}

void Planner::check(std::span<const AttentionSlice> slices) const {
  if (std::ssize(slices) > config_.max_sequences) {
    throw std::invalid_argument("a step has " + std::to_string(slices.size()) +
                                " sequences, but attention was set up for " +
                                std::to_string(config_.max_sequences));
  }
  std::int64_t tokens = 0;
  for (const AttentionSlice& slice : slices) {
    if (slice.num_tokens < 1 || slice.start_position < 0 ||
        slice.start_position > config_.max_seq_len - slice.num_tokens) {
      throw std::invalid_argument("a slice of " + std::to_string(slice.num_tokens) +
                                  " tokens at position " + std::to_string(slice.start_position) +
                                  " is empty or outside max_seq_len " +
                                  std::to_string(config_.max_seq_len));
    }
    tokens += slice.num_tokens;
  }
  if (tokens > config_.max_tokens) {
    throw std::invalid_argument("a step has " + std::to_string(tokens) +
                                " tokens, but attention was set up for " +
                                std::to_string(config_.max_tokens));
  }
}

// The positions that the slice's last token sees.
int Planner::context_of(const AttentionSlice& slice) const {
  const int end = slice.start_position + slice.num_tokens;
  return end - window_begin(end - 1);
}

void Planner::add_items(const AttentionSlice& slice, std::vector<PrefillItem>& items) const {
  for (int done = 0; done < slice.num_tokens; done += items.back().num_tokens) {
    const AttentionSlice part = within_chunk(
        {slice.first_token + done, std::min(prefill_item_tokens_, slice.num_tokens - done),
         slice.start_position + done, slice.first_block});
    items.push_back({part.first_token, part.num_tokens, part.start_position, part.first_block});
  }
}

// The prefill kernel is causal, so an image's tokens are decoded, each against all of the image.
// This takes the slice's `images`, which are the first.
void Planner::divide_at_images(AttentionSlice slice, std::span<const RowRun>& images) {
  const auto take = [&slice](int count) {
    const AttentionSlice part{slice.first_token, count, slice.start_position, slice.first_block};
    slice = {slice.first_token + count, slice.num_tokens - count, slice.start_position + count,
             slice.first_block};
    return part;
  };
  const int end = slice.first_token + slice.num_tokens;
  for (; !images.empty() && images.front().first < end; images = images.subspan(1)) {
    const auto [first, count] = images.front();
    add_items(take(first - slice.first_token), prefill_items_);
    const AttentionSlice image = take(count - 1);  // the last token sees nothing later
    add_items(image, append_items_);
    for (int i = 0; i < image.num_tokens; ++i) {
      decodes_.push_back({first + i, count - i, image.start_position + i, image.first_block});
    }
  }
  add_items(slice, prefill_items_);
}

// The prefill kernel reads a context once, but in a single block. The decode kernel reads it for
// each token, on the whole card. So a short slice is decoded where its context has several
// segments, and is more than one block's share of decoding all short slices.
void Planner::divide(std::span<const AttentionSlice> slices, std::span<const RowRun> images) {
  std::int64_t short_work = 0;
  for (const AttentionSlice& slice : slices) {
    if (is_short(slice)) short_work += std::int64_t{slice.num_tokens} * context_of(slice);
  }
  const std::int64_t longest_unsplit =
      std::max<std::int64_t>(segment_end(0), short_work * num_packs() / prefill_blocks_);

  decodes_.clear();
  prefill_items_.clear();
  append_items_.clear();
  for (const AttentionSlice& slice : slices) {
    while (!images.empty() && images.front().count == 1) images = images.subspan(1);
    if (!images.empty() && images.front().first < slice.first_token + slice.num_tokens) {
      divide_at_images(slice, images);
    } else if (slice.num_tokens == 1) {
      decodes_.push_back(within_chunk(slice));
    } else if (config_.split_short_slices && is_short(slice) &&
               context_of(slice) > longest_unsplit) {
      add_items(slice, append_items_);
      for (int i = 0; i < slice.num_tokens; ++i) {
        decodes_.push_back(
            within_chunk({slice.first_token + i, 1, slice.start_position + i, slice.first_block}));
      }
    } else {
      add_items(slice, prefill_items_);
    }
  }
  // The longest go first, so that the short ones fill the gaps at the end.
  std::sort(prefill_items_.begin(), prefill_items_.end(),
            [](const auto& a, const auto& b) { return a.first_position > b.first_position; });
}

// An item is long if it is half as much again as a multiprocessor's share of the step, and enough
// to pay for merging its parts. So the long ones are fewer than the multiprocessors, for all packs.
void Planner::find_long_items(AttentionStep& step) const {
  const auto begin = [&](const PrefillItem& item) { return window_begin(item.first_position); };
  const auto end = [](const PrefillItem& item) { return item.first_position + item.num_tokens; };
  std::int64_t positions = 0;
  for (const PrefillItem& item : prefill_items_) {
    positions += end(item) - begin(item);
    step.num_prefill_tokens += item.num_tokens;
  }
  const auto longest_whole = std::max<std::int64_t>(
      segment_begin(2), 3 * positions * num_packs() / (2 * config_.multiprocessors));
  for (const PrefillItem& item : prefill_items_) {
    if (end(item) - begin(item) <= longest_whole) break;
    ++step.num_long_items;
    step.most_segments = std::max(step.most_segments, count_segments(begin(item), end(item)));
  }
}

// The first part takes whole segments while it stays within `longest_item`, and at least one.
int Planner::first_part_end(const AttentionSlice& decode, std::int64_t longest_item) const {
  const int begin = window_begin(decode.start_position);
  if (end_of(decode) - begin <= longest_item) return end_of(decode);
  int end = segment_end(begin);
  while (segment_end(end) - begin <= longest_item) end = segment_end(end);
  return std::min(end, end_of(decode));
}

int Planner::slots_needed(std::int64_t longest_item) const {
  int slots = 0;
  for (const AttentionSlice& slice : decodes_) {
    const int later_parts = count_segments(first_part_end(slice, longest_item), end_of(slice));
    if (later_parts > 0) slots += later_parts + 1;
  }
  return slots;
}

// Returns the number of slots in use.
int Planner::plan_decodes() {
  std::int64_t positions = 0;
  for (const AttentionSlice& slice : decodes_) positions += context_of(slice);
  // A context is split only where it is more than one block's share of the step.
  std::int64_t longest_item = 1 + positions * num_packs() / decode_blocks_;
  while (slots_needed(longest_item) > max_slots_) longest_item += 1 + longest_item / 2;

  decode_items_.clear();
  int slots = 0;
  for (const AttentionSlice& slice : decodes_) {
    const int position = slice.start_position;
    const int first_end = first_part_end(slice, longest_item);
    DecodeItem item{
        .row = slice.first_token,
        .position = slice.num_tokens == 1 ? position : end_of(slice),  // where it writes nothing
        .first_block = slice.first_block,
        .begin = window_begin(position),
        .end = first_end,
        .part = 0,
        .num_parts = 1 + count_segments(first_end, end_of(slice)),
        .first_slot = slots,
    };
    for (; item.part < item.num_parts; ++item.part) {
      decode_items_.push_back(item);
      item.begin = item.end;
      item.end = std::min(segment_end(item.begin), end_of(slice));
    }
    if (item.num_parts > 1) slots += item.num_parts;
  }
  std::sort(decode_items_.begin(), decode_items_.end(),
            [](const auto& a, const auto& b) { return a.end - a.begin > b.end - b.begin; });
  return slots;
}

AttentionStep Planner::plan(std::span<const AttentionSlice> slices,
                            std::span<std::int32_t> work_list, std::span<const RowRun> images) {
  check(slices);
  if (work_list.size() < max_words()) {
    throw std::invalid_argument("attention's work list needs room for " +
                                std::to_string(max_words()) + " words, not " +
                                std::to_string(work_list.size()));
  }
  divide(slices, lookahead_ > 0 ? images : std::span<const RowRun>());
  const int slots = plan_decodes();

  const int num_decodes = static_cast<int>(decodes_.size());
  const int num_decode_items = static_cast<int>(decode_items_.size());
  const int list_words = kWordsOf<WorkListHeader> + num_decode_items * kWordsOf<DecodeItem>;
  const int last_list = config_.has_sharing_layers ? sharing_offset(num_decodes) : 0;
  const auto write_list = [&](int offset) {
    const WorkListHeader header{
        .num_decode_items = num_decode_items,
        .arrivals_offset = last_list + list_words - offset,
        .decode_tickets = 0,
        .prefill_tickets = 0,
    };
    return append<DecodeItem>(append<WorkListHeader>(&work_list[offset], {&header, 1}),
                              decode_items_);
  };
  std::int32_t* end = write_list(0);
  if (config_.has_sharing_layers) {
    for (DecodeItem& item : decode_items_) ++item.position;
    end = write_list(last_list);
  }
  end = std::fill_n(end, slots / 2 * num_packs(), 0);
  end = append<PrefillItem>(end, prefill_items_);
  end = append<PrefillItem>(end, append_items_);
  AttentionStep step{
      .work_list_words = static_cast<std::size_t>(end - work_list.data()),
      .num_decodes = num_decodes,
      .num_prefill_items = static_cast<int>(prefill_items_.size()),
      .num_append_items = static_cast<int>(append_items_.size()),
  };
  find_long_items(step);
  return step;
}

}  // namespace trtstack::cuda::attention
