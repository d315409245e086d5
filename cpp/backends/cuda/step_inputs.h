// Turns a Batch into the DeviceStep that kernels read.
#pragma once

#include <algorithm>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#include "backends/cuda/staging_buffer.h"
#include "backends/cuda/step.h"
#include "common/check.h"
#include "runtime/ranks/device.h"
#include "support/arithmetic.h"

namespace trtstack::cuda {

class StepInputs {
 public:
  // Room for a slice's table, sample and adjustments in a usual step.
  static constexpr std::size_t kBytesPerOutput = 8192;

  // `attention` has one for each KV group, unless they are latent. All but `plan` and `limits`
  // outlive this.
  StepInputs(Allocator& allocator, const Plan& plan, const StepLimits& limits,
             const MemoryMap& memory, std::span<PagedAttention> attention)
      : allocator_(allocator),
        memory_(memory),
        attention_(attention),
        num_groups_(plan.kv_groups.size()),
        max_seq_len_(limits.max_seq_len),
        has_long_rope_(plan.max_short_length.has_value()),
        has_states_(plan.state_bytes > 0),
        has_rope_axes_(has_rope_axes(plan)),
        image_width_(plan.image_width),
        fixed_bytes_(most_fixed_bytes(limits)),
        buffer_(allocator, limits.max_outputs * kBytesPerOutput + usual_image_bytes(plan, limits),
                fixed_bytes_) {
    slices_.reserve(limits.max_slices);
  }

  // Grows the buffer for a batch with unusually long tables or many adjustments. Returns whether
  // it did, which moves every address.
  bool make_room(const Batch& batch, cudaStream_t stream) {
    const std::size_t needed = floating_bytes_of(batch);
    if (needed <= buffer_.floating_bytes()) return false;
    check(cudaStreamSynchronize(stream), "finishing a step");
    buffer_ = StagingBuffer(allocator_, 2 * needed, fixed_bytes_);
    return true;
  }

  // Fills the host copy `slot` and points `step` at its place on the device. With `padded_rows`,
  // single-token slices in the null block bring the tokens and the outputs up to that number.
  // With `by_rows`, attention is left to be planned on the device.
  void stage(const Batch& batch, std::optional<int> padded_rows, int slot, DeviceStep& step,
             bool by_rows = false) {
    by_rows_ = by_rows;
    buffer_.begin(slot);
    step.padded = padded_rows.has_value();
    step.num_tokens = padded_rows.value_or(batch.tokens.size());
    step.num_outputs = padded_rows.value_or(batch.output_rows.size());
    step.block_tables = reinterpret_cast<const std::int32_t*>(buffer_.base());
    step.block_table_words = buffer_.floating_bytes() / kWord;
    step.forwarded_tokens = copy_in(batch.forwarded_tokens);
    step.links = copy_in(batch.links);
    stage_rows(batch, step);
    stage_adapters(batch, step);
    if (has_long_rope_) stage_rope_rows(batch, step);
    if (has_states_) stage_states(batch, step);
    if (num_groups_ == 0) stage_slices(batch, step);
    if (has_rope_axes_) stage_rope_positions(batch, step);
    if (image_width_ > 0) stage_images(batch, step);
    step.groups.resize(num_groups_);
    for (std::size_t group = 0; group < num_groups_; ++group) {
      stage_group(batch, group, step);
      stage_block_copies(batch, group, step.groups[group]);
    }
    stage_sampling(batch, step);
  }

  void upload(cudaStream_t stream) const { buffer_.upload(stream); }

 private:
  static constexpr std::size_t kWord = sizeof(std::int32_t);
  static constexpr std::size_t kMostPadding = 64;  // rows, up to a graph's bucket

  static std::size_t padded(std::size_t bytes) { return round_up(bytes, kAlignment); }

  template <class T>
  static std::size_t padded(const std::vector<T>& values) {
    return padded(values.size() * sizeof(T));
  }

  // A tower's buffer never grows, since that would capture graphs of its kernels.
  static std::size_t usual_image_bytes(const Plan& plan, const StepLimits& limits) {
    constexpr std::int32_t kUsualRows = 2048;
    const std::size_t rows =
        plan.tower ? limits.max_tokens : std::min(limits.max_tokens, kUsualRows);
    return padded(rows * plan.image_width * sizeof(float));
  }

  std::size_t image_floats_of(const Batch& batch) const {
    std::size_t rows = 0;
    for (const ImageRun& run : batch.image_runs) rows += run.num_tokens;
    return rows * image_width_;
  }

  std::size_t most_fixed_bytes(const StepLimits& limits) const {
    const std::size_t token_arrays = (has_long_rope_ ? 4 : 3) + num_groups_ - attention_.size();
    std::size_t bytes = token_arrays * padded(limits.max_tokens * kWord) +
                        2 * padded(limits.max_outputs * kWord) + padded(2 * kWord);
    for (const PagedAttention& group : attention_)
      bytes += padded(group.max_work_list_words() * kWord);
    if (num_groups_ == 0) bytes += padded((limits.max_tokens + 1) * kWord);
    if (has_rope_axes_) bytes += padded(limits.max_tokens * sizeof(RopePosition));
    if (image_width_ > 0) bytes += padded(limits.max_tokens * kWord);
    if (has_states_) {
      bytes += 2 * padded((limits.max_tokens + 1) * kWord) +
               padded((limits.max_tokens + 1) * sizeof(StateRun));
    }
    return bytes;
  }

  std::size_t floating_bytes_of(const Batch& batch) const {
    std::size_t bytes = padded(batch.forwarded_tokens) + padded(batch.samples) +
                        padded(batch.samples.size() * kWord) + padded(batch.adjustments) +
                        padded(batch.masks) + padded(image_floats_of(batch) * sizeof(float));
    bytes += padded(batch.links) + padded(batch.guess_samples);
    for (const auto& table : batch.block_tables) {
      if (!batch.links.empty()) bytes += padded((batch.tokens.size() + kMostPadding) * kWord);
      bytes += padded((table.size() + 1) * kWord) + padded(batch.block_copies);
    }
    return bytes;
  }

  template <class T>
  T* copy_in(const std::vector<T>& values) {
    const Staged<T> staged = buffer_.floating<T>(values.size());
    std::ranges::copy(values, staged.host.begin());
    return staged.device;
  }

  // Padding rows hold token 0 at position 0, and padding outputs repeat row 0.
  void stage_rows(const Batch& batch, DeviceStep& step) {
    const auto zero_filled = [&](const std::vector<std::int32_t>& values, int count) {
      const auto staged = buffer_.fixed<std::int32_t>(count);
      std::fill(std::ranges::copy(values, staged.host.begin()).out, staged.host.end(), 0);
      return staged;
    };
    step.tokens = zero_filled(batch.tokens, step.num_tokens).device;
    step.output_rows = zero_filled(batch.output_rows, step.num_outputs).device;
    const auto positions = zero_filled({}, step.num_tokens);
    step.longest_context = step.padded ? max_seq_len_ : 0;
    for (const SequenceSlice& slice : batch.slices) {
      step.longest_context =
          std::max(step.longest_context, slice.start_position + slice.num_tokens);
      const auto first = positions.host.begin() + slice.first_token;
      std::iota(first, first + slice.num_tokens, slice.start_position);
    }
    step.positions = positions.device;
    const auto counts = buffer_.fixed<std::int32_t>(2);
    counts.host[0] = static_cast<std::int32_t>(batch.tokens.size());
    counts.host[1] = static_cast<std::int32_t>(batch.output_rows.size());
    step.real_counts = counts.device;
  }

  void stage_adapters(const Batch& batch, DeviceStep& step) {
    step.token_adapters = step.output_adapters = nullptr;
    if (!batch.has_adapters()) return;
    const auto tokens = buffer_.fixed<AdapterPlace>(step.num_tokens);
    const auto outputs = buffer_.fixed<AdapterPlace>(step.num_outputs);
    std::ranges::fill(tokens.host, kNoAdapter);
    std::ranges::fill(outputs.host, kNoAdapter);
    for (const SequenceSlice& slice : batch.slices) {
      std::ranges::fill(tokens.host.subspan(slice.first_token, slice.num_tokens), slice.adapter);
    }
    std::ranges::transform(batch.output_rows, outputs.host.begin(),
                           [&](std::int32_t row) { return tokens.host[row]; });
    step.token_adapters = tokens.device;
    step.output_adapters = outputs.device;
  }

  void stage_rope_rows(const Batch& batch, DeviceStep& step) {
    const auto rows = buffer_.fixed<std::int32_t>(step.num_tokens);
    std::iota(rows.host.begin(), rows.host.end(), 0);
    for (const SequenceSlice& slice : batch.slices) {
      if (!slice.is_long) continue;
      for (std::int32_t& row : rows.host.subspan(slice.first_token, slice.num_tokens)) {
        row += step.num_tokens;
      }
    }
    step.rope_rows = rows.device;
  }

  // A padding row is a slice of its own.
  void stage_slices(const Batch& batch, DeviceStep& step) {
    const std::size_t count = batch.slices.size() + step.num_tokens - batch.tokens.size();
    const auto starts = buffer_.fixed<std::int32_t>(count + 1);
    const auto padding =
        std::ranges::transform(batch.slices, starts.host.begin(), &SequenceSlice::first_token).out;
    std::iota(padding, starts.host.end(), static_cast<std::int32_t>(batch.tokens.size()));
    step.slices = {static_cast<int>(count), starts.device};
  }

  void stage_rope_positions(const Batch& batch, DeviceStep& step) {
    const auto staged = buffer_.fixed<RopePosition>(step.num_tokens);
    std::ranges::fill(staged.host, RopePosition{});
    for (const SequenceSlice& slice : batch.slices) {
      for (int i = 0; i < slice.num_tokens; ++i) {
        const std::size_t token = slice.first_token + i;
        staged.host[token] = batch.rope_position(token, slice.start_position + i);
      }
    }
    step.rope_positions = reinterpret_cast<std::int32_t*>(staged.device);
  }

  void stage_images(const Batch& batch, DeviceStep& step) {
    const auto places = buffer_.fixed<std::int32_t>(step.num_tokens);
    const auto features = buffer_.floating<float>(image_floats_of(batch));
    step.image_features = reinterpret_cast<const float*>(buffer_.base());
    step.image_places = places.device;
    std::ranges::fill(places.host, -1);
    std::ptrdiff_t done = 0;
    for (const ImageRun& run : batch.image_runs) {
      std::copy_n(run.rows.get(), run.num_tokens * image_width_, features.host.begin() + done);
      for (std::int32_t& place : places.host.subspan(run.first_token, run.num_tokens)) {
        place = static_cast<std::int32_t>(features.device - step.image_features + done);
        done += image_width_;
      }
    }
  }

  // A padding row is a slice of one run, which starts from zero and keeps nothing. A padded step
  // has a slice for each row, so drafts leave the last ones empty.
  void stage_states(const Batch& batch, DeviceStep& step) {
    const auto num_real = static_cast<std::int32_t>(batch.tokens.size());
    const std::size_t padding = step.num_tokens - num_real;
    const auto runs = buffer_.fixed<StateRun>(batch.state_runs.size() + padding + 1);
    const auto firsts =
        buffer_.fixed<std::int32_t>((step.padded ? step.num_tokens : batch.slices.size()) + 1);
    const auto offsets = buffer_.fixed<std::int32_t>(step.num_tokens);
    auto next_run = std::ranges::copy(batch.state_runs, runs.host.begin()).out;
    for (auto row = num_real; row < step.num_tokens; ++row) *next_run++ = {row, 1};
    *next_run = {};
    const auto num_runs = static_cast<std::int32_t>(runs.host.size()) - 1;
    std::ranges::fill(offsets.host.subspan(num_real), 0);
    for (const SequenceSlice& slice : batch.slices) {
      const auto own = offsets.host.subspan(slice.first_token, slice.num_tokens);
      std::iota(own.begin(), own.end(), 0);
    }
    auto first = firsts.host.begin();
    for (std::int32_t run = 0; run < num_runs; ++run) {
      if (offsets.host[runs.host[run].first_token] == 0) *first++ = run;
    }
    std::fill(first, firsts.host.end(), num_runs);
    step.states = {step.num_tokens, static_cast<int>(firsts.host.size()) - 1,
                   firsts.device,   runs.device,
                   offsets.device,  by_rows_};
  }

  void stage_group(const Batch& batch, std::size_t group, DeviceStep& step) {
    const std::vector<BlockId>& blocks = batch.block_tables[group];
    const auto tables = buffer_.floating<BlockId>(blocks.size() + 1);
    std::ranges::copy(blocks, tables.host.begin());
    tables.host.back() = memory_.kv_pools[group].num_blocks;  // the null block
    const auto first_entry = static_cast<std::int32_t>(tables.device - step.block_tables);
    const auto null_entry = static_cast<std::int32_t>(first_entry + blocks.size());

    slices_.clear();
    for (const SequenceSlice& slice : batch.slices) {
      slices_.push_back({slice.first_token, slice.num_tokens, slice.start_position,
                         first_entry + slice.first_block});
    }
    for (auto row = static_cast<std::int32_t>(batch.tokens.size()); row < step.num_tokens; ++row) {
      slices_.push_back({row, 1, 0, null_entry});
    }

    if (attention_.empty() || !batch.links.empty()) {
      const auto starts = attention_.empty() ? buffer_.fixed<std::int32_t>(step.num_tokens)
                                             : buffer_.floating<std::int32_t>(step.num_tokens);
      for (const auto& [first_token, num_tokens, position, start] : slices_) {
        std::ranges::fill(starts.host.subspan(first_token, num_tokens), start);
      }
      step.groups[group].token_tables = starts.device;
      step.groups[group].null_table = null_entry;
    }
    if (attention_.empty() || by_rows_) return;
    PagedAttention& attention = attention_[group];
    const auto work_list = buffer_.fixed<std::int32_t>(attention.max_work_list_words());
    GroupStep& planned = step.groups[group];
    std::vector<attention::RowRun> images;
    images.reserve(batch.image_runs.size());
    for (const ImageRun& run : batch.image_runs) {
      images.push_back({run.first_token, run.num_tokens});
    }
    planned.attention = attention.plan(slices_, work_list.host, images);
    planned.work_list = work_list.device;
    buffer_.skip_last((work_list.host.size() - planned.attention.work_list_words) * kWord);
  }

  void stage_block_copies(const Batch& batch, std::size_t group, GroupStep& step) {
    const auto pairs = buffer_.floating<std::int32_t>(2 * batch.block_copies.size());
    std::size_t words = 0;
    for (const BlockCopy& copy : batch.block_copies) {
      if (static_cast<std::size_t>(copy.group) != group) continue;
      pairs.host[words++] = copy.source;
      pairs.host[words++] = copy.destination;
    }
    step.block_copies = pairs.device;
    step.num_block_copies = static_cast<int>(words / 2);
  }

  void stage_sampling(const Batch& batch, DeviceStep& step) {
    step.samples = copy_in(batch.samples);
    step.guess_samples = copy_in(batch.guess_samples);
    step.adjustments = copy_in(batch.adjustments);
    step.masks = copy_in(batch.masks);
    const auto firsts = buffer_.floating<std::int32_t>(batch.samples.size());
    step.num_alternatives = 0;
    for (std::size_t i = 0; i < batch.samples.size(); ++i) {
      firsts.host[i] = step.num_alternatives;
      step.num_alternatives += batch.samples[i].num_alternatives;
    }
    step.first_alternatives = firsts.device;
  }

  Allocator& allocator_;
  const MemoryMap& memory_;
  std::span<PagedAttention> attention_;
  std::size_t num_groups_;
  int max_seq_len_;
  bool has_long_rope_;
  bool has_states_;
  bool has_rope_axes_;
  std::ptrdiff_t image_width_;
  std::size_t fixed_bytes_;
  StagingBuffer buffer_;
  bool by_rows_ = false;                // of the step being staged
  std::vector<AttentionSlice> slices_;  // kept for its capacity
};

}  // namespace trtstack::cuda
