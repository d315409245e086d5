// One step of work for a runner, and its outcome. Flat arrays, so that a step is one upload.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/adapter_layout.h"
#include "runtime/sampling_spec.h"
#include "trtstack/request.h"

namespace trtstack {

using BlockId = std::int32_t;

// In a block table: a block that has left its group's attention window. It is never read.
inline constexpr BlockId kReleasedBlock = -1;

// Consecutive tokens of one sequence. Slices lie in Batch::tokens in order, with no gaps.
struct SequenceSlice {
  std::int32_t first_token = 0;  // index into Batch::tokens
  std::int32_t num_tokens = 0;
  std::int32_t start_position = 0;  // tokens of this sequence that are already in the cache
  // Index into each of Batch::block_tables. The table has an entry for every block up to the one
  // that holds the slice's last token.
  std::int32_t first_block = 0;
  bool is_long = false;  // see RunnerInfo::max_short_length
  AdapterPlace adapter = kNoAdapter;
};

// Batch::tokens[token] is not known to the host yet: it is what the step before this one drew
// for its Batch::samples[sample].
struct ForwardedToken {
  std::int32_t token = 0;
  std::int32_t sample = 0;
};

// Copies a whole block, for every layer of its group, before the step computes anything.
// No copy's destination is another's source.
struct BlockCopy {
  std::int32_t group = 0;
  BlockId source = 0;
  BlockId destination = 0;
};

using StateSlot = std::int32_t;
inline constexpr StateSlot kNoState = -1;

// Consecutive tokens of one slice, which take a recurrent state from `source` and leave it in
// `destination`. The two may be one slot. A slice's later runs each start from the destination of
// the run before, and no other slice of the step names a destination.
struct StateRun {
  std::int32_t first_token = 0;  // index into Batch::tokens
  std::int32_t num_tokens = 0;
  StateSlot source = kNoState;  // at position 0, where the state is zero
  StateSlot destination = kNoState;
};

// Consecutive tokens of one slice that are of one image. Where they see each other both ways, the
// run goes to the image's end.
struct ImageRun {
  std::int32_t first_token = 0;  // index into Batch::tokens
  std::int32_t num_tokens = 0;
  std::shared_ptr<const float> rows;  // [num_tokens, the plan's image_width]
};

// For a RoPE with axes: a token's time, row and column. In text the three are equal.
using RopePosition = std::array<std::int32_t, 3>;

inline constexpr std::int32_t kMaxDraftLength = 32;

// How a slice ends, and how it goes on from the step before. With these a runner judges drafts
// itself, so that the next step can be submitted before the host knows how many were accepted.
struct SliceLink {
  std::int32_t first_token = 0;  // these two are the slice's
  std::int32_t num_tokens = 0;
  std::int32_t num_drafts = 0;  // its last tokens
  // It draws before the first draft and after each, by so many Batch::samples from this one on.
  std::int32_t first_sample = kNone;
  TokenId next_token = 0;  // of its prompt, if it draws none
  // Its sequence's slice in the step before, if that had drafts. Its first token is then that one's
  // last draw that counts, and its positions are too high by as many drafts as were rejected.
  std::int32_t previous = kNone;
  std::int32_t previous_guesser = kNone;  // of the step before, if its drafts are those guesses
  std::int32_t guesser = kNone;           // index into Batch::guess_samples
};

// What a slice leaves for the next step.
struct Verdict {
  TokenId token = 0;
  std::int32_t num_rejected = 0;
  StateSlot state = kNoState;
};

// `row_runs` is null unless each token has a run of its own.
TRTSTACK_HOST_DEVICE inline Verdict judge_drafts(const SliceLink& link, const TokenId* tokens,
                                                 const SampledToken* samples,
                                                 const StateRun* row_runs) {
  if (link.first_sample == kNone) return {};
  const std::int32_t first = link.first_token + link.num_tokens - 1 - link.num_drafts;
  const SampledToken* draws = samples + link.first_sample;
  std::int32_t kept = 0;
  while (kept < link.num_drafts && draws[kept].token == tokens[first + kept + 1]) ++kept;
  return {draws[kept].token, link.num_drafts - kept,
          row_runs != nullptr ? row_runs[first + kept].destination : kNoState};
}

// What follows a row of the slice: its draw, if it has one.
TRTSTACK_HOST_DEVICE inline TokenId token_after(const SliceLink& link, std::int32_t row,
                                                const TokenId* tokens,
                                                const SampledToken* samples) {
  const std::int32_t draw = row - (link.first_token + link.num_tokens - 1 - link.num_drafts);
  if (draw < 0) return tokens[row + 1];
  return link.first_sample == kNone ? link.next_token : samples[link.first_sample + draw].token;
}

struct Batch {
  Tokens tokens;
  std::vector<ForwardedToken> forwarded_tokens;
  std::vector<SequenceSlice> slices;
  std::vector<std::vector<BlockId>> block_tables;  // [KV group][all slices' tables, end to end]
  std::vector<BlockCopy> block_copies;
  std::vector<StateRun> state_runs;  // for a model with recurrent state, they cover the tokens
  std::vector<ImageRun> image_runs;  // in order
  std::vector<RopePosition> rope_positions;  // of the first tokens; the rest have their positions

  std::vector<std::int32_t> output_rows;  // ascending indices into tokens: the rows with logits
  std::vector<SampleSpec> samples;        // any number for one output row
  std::vector<TokenAdjustment> adjustments;
  std::vector<std::uint32_t> masks;
  std::vector<std::int32_t> returned_logits;  // indices into output_rows

  std::vector<SliceLink> links;  // none, or one for each slice; a draft head runs only with them
  // The head guesses what follows each guesser's last draw that counts. The runner sets `output`
  // and `position`. A guesser's tables reach as far as RunnerInfo::draft_head says.
  std::vector<SampleSpec> guess_samples;
  std::int32_t guess_depth = 0;
  // A runner with one step in flight may stop once the head gives every guesser's chain less.
  float least_guess_chance = 0;

  // Whether any link leaves something to the step before.
  bool resumes() const {
    return std::ranges::any_of(links, [](const SliceLink& link) {
      return link.previous != kNone || link.previous_guesser != kNone;
    });
  }

  bool has_adapters() const {
    return std::ranges::any_of(slices, [](const auto& own) { return own.adapter != kNoAdapter; });
  }

  RopePosition rope_position(std::size_t token, std::int32_t position) const {
    return token < rope_positions.size() ? rope_positions[token]
                                         : RopePosition{position, position, position};
  }

  // Empties every array and keeps its capacity.
  void clear() {
    tokens.clear();
    forwarded_tokens.clear();
    slices.clear();
    for (auto& table : block_tables) table.clear();
    block_copies.clear();
    state_runs.clear();
    image_runs.clear();
    rope_positions.clear();
    output_rows.clear();
    samples.clear();
    adjustments.clear();
    masks.clear();
    returned_logits.clear();
    links.clear();
    guess_samples.clear();
  }
};

// Views of the runner's memory, valid until its next submit() or collect().
struct StepResult {
  std::span<const SampledToken> samples;  // one for each of Batch::samples
  // For each sample in order, its num_alternatives likeliest tokens, best first.
  std::span<const Alternative> alternatives;
  std::span<const float> logits;          // [Batch::returned_logits, vocab], as the model gave them
  std::span<const SampledToken> guesses;  // [depth, Batch::guess_samples]
  float guess_seconds = 0;                // that the draft head took, if it guessed
};

}  // namespace trtstack
