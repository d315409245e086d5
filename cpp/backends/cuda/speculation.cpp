#include "backends/cuda/speculation.h"

#include <algorithm>
#include <utility>

namespace trtstack::cuda {
namespace {

// Each row reads its context for itself. With more, the prefill kernel does better, which reads it
// once for a slice, and the host's part of a step matters less.
constexpr int kMostRows = 64;
constexpr std::string_view kSpeculation = "speculation (lower max_batch_size)";

// The arrays of a head's passes. Graphs hold their addresses.
enum HeadArray : std::uint8_t {
  kNextTokens,
  kGuesserRows,
  kHeadTokens,
  kHeadPositions,
  kSourceRows,
  kHeadOutputRows,
  kRealCounts,
  kNumHeadArrays,
};

std::int32_t* words_of(const DeviceBuffer& buffer) {
  return reinterpret_cast<std::int32_t*>(buffer.get());
}

// Each slice has a token and its drafts, and no more.
bool only_decodes(const Batch& batch) {
  const auto decodes = [](const SliceLink& link) { return link.num_tokens == link.num_drafts + 1; };
  return !batch.links.empty() && std::ranges::all_of(batch.links, decodes);
}

bool goes_on_from_drafts(const SliceLink& link) { return link.previous != kNone; }

}  // namespace

std::int64_t positions_seen(const Batch& batch) {
  std::int64_t positions = 0;
  for (const SequenceSlice& slice : batch.slices) {
    positions += std::int64_t{slice.num_tokens} * (slice.start_position + slice.num_tokens);
  }
  return positions;
}

Speculation::Speculation(const Plan& plan, const StepLimits& limits, const MemoryMap& memory,
                         std::span<PagedAttention> attention, Allocator& allocator,
                         DeviceStep& step, StepOutputs& outputs, RunPass run_pass)
    : plan_(plan),
      limits_(limits),
      memory_(memory),
      attention_(attention),
      step_(step),
      outputs_(outputs),
      run_pass_(std::move(run_pass)),
      max_rows_(std::min({kMostRows, limits.max_tokens, limits.max_outputs})),
      groups_(plan.kv_groups.size()),
      verdicts_(allocator.device(limits.max_slices * sizeof(Verdict), kSpeculation)) {
  const auto words = [&](std::size_t count) {
    return allocator.device(count * sizeof(std::int32_t), kSpeculation);
  };
  for (std::size_t i = 0; i < attention.size(); ++i) {
    const int most = plan.draft_head ? limits.max_outputs : max_rows_;
    groups_[i].work_list = words(attention[i].step_of_rows(most).work_list_words);
  }
  if (!plan.draft_head) return;

  const auto take = [&](std::int32_t index) {
    Group& group = groups_[index];
    if (!std::exchange(group.is_the_heads, true)) group.head_tables = words(memory.arena_rows);
  };
  for (const Operation& operation :
       std::span(plan.operations).subspan(plan.draft_head->first_operation)) {
    if (const auto* op = std::get_if<AttentionOp>(&operation.op)) take(op->kv_group);
    for_each_field<LatentLayer>(operation,
                                [&](const LatentLayer& layer, FieldUse) { take(layer.kv_group); });
  }
  head_arrays_ = words(kNumHeadArrays * memory.arena_rows);
  head_specs_ = allocator.device(limits.max_outputs * sizeof(SampleSpec), kSpeculation);
  const std::size_t guess_bytes = sizeof(SampledToken) * limits.max_slices * kMaxDraftLength;
  guesses_ = allocator.device(guess_bytes, kSpeculation);
  for (Slot& slot : slots_) {
    slot = {allocator.pinned(guess_bytes), 0, make_event(cudaEventDefault),
            make_event(cudaEventDefault)};
  }
}

std::int32_t* Speculation::head_array(int index) const {
  return head_arrays_ ? words_of(head_arrays_) + index * memory_.arena_rows : nullptr;
}

bool Speculation::plans_by_rows(const Batch& batch) const {
  return std::ssize(batch.tokens) <= max_rows_ && only_decodes(batch) &&
         (batch.tokens.size() > batch.slices.size() ||
          std::ranges::any_of(batch.links, goes_on_from_drafts));
}

void Speculation::use_own_work_list(std::size_t group) {
  if (attention_.empty()) return;
  step_.groups[group].attention = attention_[group].step_of_rows(step_.num_tokens);
  step_.groups[group].work_list = words_of(groups_[group].work_list);
}

void Speculation::attend_by_rows() {
  for (std::size_t group = 0; group < groups_.size(); ++group) use_own_work_list(group);
}

void Speculation::plan_rows(std::int64_t most_positions) {
  for (std::size_t i = 0; i < attention_.size(); ++i) {
    attention_[i].plan_rows({.count = step_.num_tokens,
                             .most_positions = most_positions,
                             .positions = step_.positions,
                             .tables = step_.groups[i].token_tables,
                             .work_list = step_.groups[i].work_list},
                            step_.stream);
  }
}

LinkArguments Speculation::links_of(const Batch& batch) const {
  return {.links = step_.links,
          .num_slices = static_cast<int>(batch.links.size()),
          .tokens = step_.tokens,
          .row_runs = batch.state_runs.size() == batch.tokens.size() ? step_.states.runs : nullptr,
          .verdicts = reinterpret_cast<Verdict*>(verdicts_.get())};
}

void Speculation::resume(const Batch& batch) {
  if (!batch.resumes()) return;
  if (std::ranges::any_of(batch.links, goes_on_from_drafts) && !plans_by_rows(batch)) {
    throw std::logic_error("a step that goes on from drafts has a prompt, or too many rows");
  }
  launch_resume_slices({links_of(batch), step_.positions, step_.rope_positions, step_.samples,
                        guesses(), num_guessers_},
                       step_.stream);
}

void Speculation::finish(const Batch& batch, std::span<const Kernel> kernels, int slot_index) {
  Slot& slot = slots_[slot_index];
  num_guessers_ = static_cast<int>(batch.guess_samples.size());
  slot.num_guesses = batch.guess_samples.size() * batch.guess_depth;
  const auto has_drafts = [](const SliceLink& link) { return link.num_drafts > 0; };
  if (plan_.draft_head ? batch.links.empty() : std::ranges::none_of(batch.links, has_drafts))
    return;
  launch_judge_slices({links_of(batch), outputs_.latest_samples(), head_array(kNextTokens),
                       head_array(kGuesserRows)},
                      step_.stream);
  if (!plan_.draft_head) return;
  if (slot.num_guesses == 0) return run_head(batch, kernels);
  check(cudaEventRecord(slot.began.get(), step_.stream), "timing the draft head");
  run_head(batch, kernels);
  check(cudaEventRecord(slot.ended.get(), step_.stream), "timing the draft head");
  check(cudaMemcpyAsync(slot.guesses.get(), guesses(), slot.num_guesses * sizeof(SampledToken),
                        cudaMemcpyDeviceToHost, step_.stream),
        "downloading the guesses");
}

void Speculation::add_guesses(int slot_index, StepResult& result) const {
  const Slot& slot = slots_[slot_index];
  if (slot.num_guesses == 0) return;
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, slot.began.get(), slot.ended.get()),
        "timing the draft head");
  result.guesses = {reinterpret_cast<const SampledToken*>(slot.guesses.get()), slot.num_guesses};
  result.guess_seconds = milliseconds / 1000;
}

void Speculation::run_head(const Batch& batch, std::span<const Kernel> kernels) {
  const DraftHead& head = *plan_.draft_head;
  const auto count = static_cast<int>(batch.tokens.size());
  model_ = {step_.positions, step_.groups, positions_seen(batch) / count + kMaxDraftLength};
  const std::span<const Kernel> first_pass = first_pass_of(plan_, kernels);
  // A step with a prompt, or with many drafts, keeps the work lists that the host has made.
  const bool plans =
      only_decodes(batch) && (count <= max_rows_ || count == std::ssize(batch.slices));
  run_head_pass({.real_rows = count, .real_outputs = head.chain ? num_guessers_ : 0}, plans,
                first_pass);
  if (num_guessers_ == 0) return;
  if (head.block) {
    return run_head_pass({.depth = 1,
                          .block_size = head.block->size,
                          .mask_token = head.block->mask_token,
                          .real_rows = num_guessers_ * head.block->size,
                          .real_outputs = num_guessers_ * batch.guess_depth},
                         true, kernels.subspan(head.block->first_operation));
  }
  const auto& [state, next_state] = *head.chain;
  for (int depth = 1; depth < batch.guess_depth; ++depth) {
    check(cudaMemcpyAsync(memory_.address(state), memory_.address(next_state),
                          num_guessers_ * bytes_of(state.dtype, state.width),
                          cudaMemcpyDeviceToDevice, step_.stream),
          "passing the draft head's state on");
    run_head_pass({.depth = depth, .real_rows = num_guessers_, .real_outputs = num_guessers_}, true,
                  first_pass);
  }
}

// With `plans`, attention is planned here, and a pass that guesses replays a graph if there is one.
void Speculation::run_head_pass(HeadRowArguments rows, bool plans,
                                std::span<const Kernel> kernels) {
  const std::optional<int> bucket =
      plans && rows.real_outputs > 0 ? head_graphs_.bucket_for(rows.real_rows) : std::nullopt;
  // The host's work lists are for the step's own rows, with any padding.
  rows.rows = plans ? bucket.value_or(rows.real_rows) : step_.num_tokens;
  rows.outputs = bucket.value_or(rows.real_outputs);
  use_head_rows(rows.rows, rows.outputs);
  rows.num_guessers = num_guessers_;
  rows.step_positions = model_.positions;
  rows.next_tokens = head_array(kNextTokens);
  rows.guesser_rows = head_array(kGuesserRows);
  rows.guesses = guesses();
  rows.guess_specs = step_.guess_samples;
  rows.tokens = head_array(kHeadTokens);
  rows.positions = head_array(kHeadPositions);
  rows.sources = head_array(kSourceRows);
  rows.output_rows = head_array(kHeadOutputRows);
  rows.real_counts = head_array(kRealCounts);
  rows.specs = reinterpret_cast<SampleSpec*>(head_specs_.get());
  launch_head_rows(rows, step_.stream);

  if (rows.depth > 0) step_.longest_context = limits_.max_seq_len;
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    if (!groups_[i].is_the_heads) continue;
    launch_head_tables(words_of(groups_[i].head_tables), model_.groups[i].token_tables,
                       rows.sources, rows.rows, model_.groups[i].null_table, step_.stream);
    if (!plans || attention_.empty()) continue;
    use_own_work_list(i);
    attention_[i].plan_rows({.count = rows.rows,
                             .num_real = rows.real_rows,
                             .block_size = rows.block_size,
                             .most_positions = rows.real_rows * model_.positions_each,
                             .positions = rows.positions,
                             .tables = step_.groups[i].token_tables,
                             .work_list = step_.groups[i].work_list},
                            step_.stream);
  }
  if (bucket) {
    head_graphs_.launch(*bucket, /*has_adapters=*/false, step_.stream);
  } else {
    run_pass_(kernels);
  }
  if (rows.real_outputs == 0) return;
  const int depth = rows.block_size > 0 ? 0 : rows.depth;
  outputs_.draw(rows.specs, rows.real_outputs, guesses() + depth * num_guessers_, step_);
}

void Speculation::use_head_rows(int rows, int outputs) {
  step_.num_tokens = rows;
  step_.num_outputs = outputs;
  step_.tokens = head_array(kHeadTokens);
  step_.positions = head_array(kHeadPositions);
  step_.output_rows = head_array(kHeadOutputRows);
  step_.real_counts = head_array(kRealCounts);
  step_.token_adapters = step_.output_adapters = nullptr;
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    step_.groups[i].token_tables = words_of(groups_[i].head_tables);
  }
}

void Speculation::capture_head(std::span<const Kernel> kernels) {
  if (!plan_.draft_head) return;
  const DraftHead& head = *plan_.draft_head;
  const auto prepare = [&](int rows) {
    use_head_rows(rows, rows);
    step_.longest_context = limits_.max_seq_len;
    attend_by_rows();
  };
  const auto guessing =
      kernels.subspan(head.block ? head.block->first_operation : head.first_operation);
  head_graphs_.capture(max_rows_, step_.stream, prepare, [&] { run_pass_(guessing); });
}

}  // namespace trtstack::cuda
