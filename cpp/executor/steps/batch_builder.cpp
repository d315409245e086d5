#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "executor/decoding/beam_search.h"
#include "executor/guided/guide.h"
#include "executor/steps/cache_warming.h"
#include "executor/steps/planned_step.h"

namespace trtstack {
namespace {

template <typename T>
std::int32_t size_of(const std::vector<T>& values) {
  return static_cast<std::int32_t>(values.size());
}

void add_tokens(const StepSlice& slice, TokenSpan drafts, Batch& batch) {
  const Sequence& sequence = *slice.sequence;
  batch.slices.push_back({.first_token = size_of(batch.tokens),
                          .num_tokens = slice.end - slice.start,
                          .start_position = slice.start,
                          .first_block = size_of(batch.block_tables.front()),
                          .is_long = sequence.is_long});
  if (const auto& adapter = sequence.request->adapter) batch.slices.back().adapter = adapter->place;
  if (sequence.draws_in_flight > 0) {
    if (!slice.follows_drafts) {
      batch.forwarded_tokens.push_back({size_of(batch.tokens), sequence.latest_sample});
    }
    batch.tokens.push_back(0);
  } else {
    batch.tokens.insert(batch.tokens.end(), sequence.tokens.begin() + slice.start,
                        sequence.tokens.begin() + (slice.end - slice.num_drafts));
  }
  batch.tokens.insert(batch.tokens.end(), drafts.begin(), drafts.end());
}

// The batch keeps the features that it uses, so the sequence lets go of those that it has passed.
void add_images(const StepSlice& slice, Batch& batch) {
  Sequence& sequence = *slice.sequence;
  const PromptImages& images = *sequence.request->images;
  images.add_to_batch(sequence.image_features, batch);
  for (const PromptImages::Place& place : images.between(slice.start, slice.end)) {
    if (place.end <= slice.end) sequence.image_features[images.index_of(place)].reset();
  }
}

// Asks for logits at a position of the latest slice. Returns its index into Batch::output_rows.
std::int32_t output_at(std::int32_t position, Batch& batch) {
  const SequenceSlice& slice = batch.slices.back();
  const std::int32_t row = slice.first_token + position - slice.start_position;
  if (batch.output_rows.empty() || batch.output_rows.back() != row)
    batch.output_rows.push_back(row);
  return size_of(batch.output_rows) - 1;
}

void return_logits(std::int32_t output, Batch& batch) {
  if (batch.returned_logits.empty() || batch.returned_logits.back() != output) {
    batch.returned_logits.push_back(output);
  }
}

void add_prompt_rows(StepSlice& slice, Batch& batch) {
  const RequestState& request = *slice.sequence->request;
  const OutputConfig& config = request.spec.output_config;
  slice.first_prompt_row = std::max(slice.start, request.prompt_output.rows_done);
  slice.end_prompt_row = std::min(slice.end, request.prompt_output.rows_wanted);
  for (std::int32_t row = slice.first_prompt_row; row < slice.end_prompt_row; ++row) {
    const std::int32_t output = output_at(row, batch);
    if (config.return_context_logits) return_logits(output, batch);
    if (config.prompt_log_probs && row + 1 < request.prompt_length()) {
      batch.samples.push_back({.output = output,
                               .given_token = request.spec.input_token_ids[row + 1],
                               .position = row + 1,
                               .want_log_prob = true,
                               .num_alternatives = *config.prompt_log_probs});
    }
  }
}

// One after the sequence's last token and one after each draft, just as if it had been accepted.
void add_draws(const StepSlice& slice, TokenSpan drafts, Batch& batch) {
  Sequence& sequence = *slice.sequence;
  sequence.latest_sample = size_of(batch.samples);
  for (std::int32_t i = 0; i <= slice.num_drafts; ++i) {
    const std::int32_t output = output_at(slice.end - slice.num_drafts - 1 + i, batch);
    if (sequence.request->spec.output_config.return_generation_logits) return_logits(output, batch);
    sequence.sampling.add_draw(
        {.tokens = sequence.tokens,
         .drafts = drafts.first(i),
         .forwarded = sequence.draws_in_flight > 0,
         .mask = sequence.guide != nullptr ? &sequence.guide->mask(i) : nullptr},
        output, batch);
    batch.samples.back().position += sequence.drafts_in_flight;
  }
  ++sequence.draws_in_flight;
  sequence.drafts_in_flight += slice.num_drafts;
}

// For the latest slice, which has its draws. A guess is drawn as the first of those is, but for its
// mask, and is scored so that its chances can be told.
void add_link(const StepSlice& slice, Batch& batch) {
  Sequence& sequence = *slice.sequence;
  const std::int32_t index = size_of(batch.links);
  const SliceLink& link = batch.links.emplace_back(
      SliceLink{.first_token = batch.slices.back().first_token,
                .num_tokens = batch.slices.back().num_tokens,
                .num_drafts = slice.num_drafts,
                .first_sample = slice.draws ? size_of(batch.samples) - 1 - slice.num_drafts : kNone,
                .next_token = slice.draws ? 0 : sequence.tokens[slice.end],
                .previous = slice.follows_drafts ? sequence.latest_slice : kNone,
                .previous_guesser = slice.previous_guesser,
                .guesser = slice.guesser});
  sequence.latest_slice = index;
  if (slice.guesser == kNone) return;
  SampleSpec& spec = batch.guess_samples[slice.guesser] = batch.samples[link.first_sample];
  spec.count_input_token = false;
  spec.first_mask_word = kNone;
  spec.want_log_prob = true;
  spec.num_alternatives = 0;
}

// The runner only scores its likeliest token, from which the host can score any other.
HostDraw add_host_draw(const StepSlice& slice, Batch& batch) {
  Sequence& sequence = *slice.sequence;
  const OutputConfig& config = sequence.request->spec.output_config;
  const BeamSearch* search = sequence.request->beams.get();
  const std::int32_t output = output_at(slice.end - 1, batch);
  if (search == nullptr || search->needs_logits()) return_logits(output, batch);
  const std::int32_t sample = size_of(batch.samples);
  batch.samples.push_back({.output = output,
                           .position = slice.end,
                           .want_log_prob = true,
                           .num_alternatives = search != nullptr
                                                   ? search->num_alternatives()
                                                   : config.top_log_probs.value_or(0)});
  ++sequence.draws_in_flight;
  const std::int32_t of_prompt =
      (sample - slice.first_sample) * config.prompt_log_probs.value_or(0);
  return {&sequence, sample, slice.first_alternative + of_prompt,
          size_of(batch.returned_logits) - 1};
}

}  // namespace

void build_batch(PlannedStep& step, const KvCache& cache, Batch& batch) {
  batch.clear();
  batch.guess_samples.resize(step.num_guessers);
  batch.guess_depth = step.guess_depth;
  batch.least_guess_chance = step.least_guess_chance;
  std::int32_t num_alternatives = 0;
  for (std::span rest = step.slices; !rest.empty(); rest = rest.subspan(1)) {
    warm_cache_ahead(rest);
    StepSlice& slice = rest.front();
    Sequence& sequence = *slice.sequence;
    slice.first_sample = size_of(batch.samples);
    slice.first_alternative = num_alternatives;
    slice.first_logits_row = size_of(batch.returned_logits);
    slice.draws = slice.end >= sequence.context_length;
    slice.follows_drafts = sequence.drafts_in_flight > 0;

    add_tokens(slice, step.drafts_of(slice), batch);
    if (sequence.request->images != nullptr) add_images(slice, batch);
    cache.add_to_batch(sequence.kv, slice.start, step.id, batch, sequence.drafts_in_flight);
    if (slice.start < sequence.context_length) add_prompt_rows(slice, batch);
    if (slice.draws && sequence.request->draws_on_host) {
      step.host_draws.push_back(add_host_draw(slice, batch));
    } else if (slice.draws) {
      add_draws(slice, step.drafts_of(slice), batch);
    }
    if (slice.draws && sequence.guide != nullptr) ++step.num_guided_draws;
    if (step.has_links) add_link(slice, batch);

    for (auto i = slice.first_sample; i < size_of(batch.samples); ++i) {
      num_alternatives += batch.samples[i].num_alternatives;
    }
  }
}

}  // namespace trtstack
