#include "harness.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>
#include <span>
#include <utility>

#include "reference.h"

namespace trtstack::testing {
namespace {

template <typename T, typename More>
void extend(std::vector<T>& values, const More& more) {
  values.insert(values.end(), more.begin(), more.end());
}

template <typename T>
std::vector<T> head(const std::vector<T>& values, std::size_t count) {
  return {values.begin(), values.begin() + std::min(count, values.size())};
}

std::vector<std::pair<TokenId, float>> flatten(const std::vector<ScoredToken>& positions) {
  std::vector<std::pair<TokenId, float>> flat;
  for (const ScoredToken& scored : positions) {
    flat.emplace_back(scored.chosen.token, scored.chosen.log_prob);
    for (const auto& [token, log_prob] : scored.top) flat.emplace_back(token, log_prob);
  }
  return flat;
}

void join(const Request& request, const Result& result, SequenceRecord& record) {
  REQUIRE_FALSE(record.last.is_sequence_final);
  REQUIRE((request.streaming || result.is_sequence_final));
  REQUIRE(result.is_sequence_final == (result.finish_reason != FinishReason::kNotFinished));
  if (record.first) {
    REQUIRE_FALSE((result.scored_prompt || result.context_logits));
  } else {
    record.first = result;
  }
  if (request.return_all_generated_tokens) record = {.first = std::move(record.first)};

  Tokens tokens = result.output_token_ids;
  if (!request.streaming && !request.output_config.exclude_input_from_output) {
    REQUIRE(head(tokens, request.input_token_ids.size()) == request.input_token_ids);
    tokens.erase(tokens.begin(), tokens.begin() + std::ssize(request.input_token_ids));
  }
  extend(record.generated, tokens);
  extend(record.scored_tokens, result.scored_tokens);
  if (result.generation_logits) extend(record.generation_logits, result.generation_logits->values);
  REQUIRE(result.decoding_iter == std::ssize(record.generated) + (result.end_token ? 1 : 0));
  REQUIRE(result.num_cached_tokens == record.first->num_cached_tokens);
  record.last = result;
}

void check_prompt_output(const OutputConfig& config, const SequenceRecord& record,
                         const SoloRun& solo) {
  const Result& first = *record.first;
  if (record.last.decoding_iter > 0) {
    REQUIRE(first.scored_prompt.has_value() == config.prompt_log_probs.has_value());
    REQUIRE(first.context_logits.has_value() == config.return_context_logits);
  }
  if (first.scored_prompt) REQUIRE(flatten(*first.scored_prompt) == flatten(solo.scored_prompt));
  if (first.context_logits) REQUIRE(first.context_logits->values == solo.context_logits);
}

void check_generation(const OutputConfig& config, const SequenceRecord& record,
                      const SoloRun& solo) {
  const Result& last = record.last;
  const std::size_t count = record.generated.size();
  if (last.finish_reason == FinishReason::kCancelled ||
      last.finish_reason == FinishReason::kTimedOut) {
    REQUIRE(record.generated == head(solo.generated, count));
  } else {
    REQUIRE(record.generated == solo.generated);
    REQUIRE(last.finish_reason == solo.finish_reason);
  }
  const bool has_end_token = last.finish_reason == FinishReason::kEndId;
  const std::size_t num_draws = count + (has_end_token ? 1 : 0);
  REQUIRE(last.end_token.has_value() == has_end_token);
  REQUIRE(std::cmp_equal(last.decoding_iter, num_draws));
  REQUIRE(flatten(record.scored_tokens) ==
          flatten(head(solo.scored_tokens, config.top_log_probs ? num_draws : 0)));
  REQUIRE(record.generation_logits ==
          head(solo.generation_logits, config.return_generation_logits ? count * kVocabSize : 0));
  REQUIRE(last.log_probs.has_value() == config.return_log_probs);
  if (!last.log_probs) return;
  std::vector<float> log_probs;
  for (const auto& scored : head(solo.scored_tokens, count)) {
    log_probs.push_back(scored.chosen.log_prob);
  }
  REQUIRE(*last.log_probs == log_probs);
  REQUIRE(*last.cum_log_prob == std::accumulate(log_probs.begin(), log_probs.end(), 0.0F));
}

bool is_same_beam(const Request& request, const Result& beam, const SoloBeam& solo) {
  const OutputConfig& config = request.output_config;
  Tokens tokens;
  if (!request.streaming && !config.exclude_input_from_output) tokens = request.input_token_ids;
  extend(tokens, solo.run.generated);
  std::vector<float> log_probs;
  for (const auto& scored : solo.run.scored_tokens) log_probs.push_back(scored.chosen.log_prob);
  const FinishReason reason = solo.run.finish_reason;
  return beam.output_token_ids == tokens && beam.beam_score == static_cast<float>(solo.score) &&
         (reason == FinishReason::kNotFinished || beam.finish_reason == reason) &&
         beam.end_token.has_value() == (reason == FinishReason::kEndId) &&
         beam.cum_log_prob == std::accumulate(log_probs.begin(), log_probs.end(), 0.0F) &&
         (!config.return_log_probs ||
          beam.log_probs == head(log_probs, solo.run.generated.size())) &&
         (!config.top_log_probs ||
          flatten(beam.scored_tokens) == flatten(solo.run.scored_tokens)) &&
         (!config.return_generation_logits ||
          beam.generation_logits->values == solo.run.generation_logits);
}

bool has_beams(const Request& request, const Result& result, std::vector<SoloBeam> beams) {
  const SamplingConfig& config = request.sampling_config;
  beams.resize(config.num_return_sequences.value_or(config.beam_width),
               {.run = {.finish_reason = FinishReason::kNotFinished}, .score = -INFINITY});
  return std::ranges::equal(result.beams, beams, [&](const Result& beam, const SoloBeam& solo) {
    return is_same_beam(request, beam, solo);
  });
}

// A search that was cut off has the beams of some step.
void check_search(const Outcome& outcome, const SoloSearch& solo) {
  const Request& request = outcome.request;
  for (std::size_t i = 0; i < outcome.searches.size(); ++i) {
    CAPTURE(i);
    const Result& result = outcome.searches[i];
    REQUIRE(result.output_token_ids == result.beams.at(0).output_token_ids);
    if (!result.is_final) {
      REQUIRE((request.streaming && has_beams(request, result, solo.steps.at(i + 1))));
    } else if (solo.fails || !has_beams(request, result, solo.steps.back())) {
      REQUIRE((result.finish_reason == FinishReason::kCancelled ||
               result.finish_reason == FinishReason::kTimedOut));
      REQUIRE(std::ranges::any_of(
          solo.steps, [&](const auto& beams) { return has_beams(request, result, beams); }));
    }
  }
  REQUIRE((!outcome.error || solo.fails));
}

std::unique_ptr<Runner> draft_runner_for(const Setup& setup) {
  if (!setup.draft) return nullptr;
  const DraftSetup& draft = *setup.draft;
  RunnerInfo info{
      .vocab_size = kVocabSize,
      .tokens_per_block = draft.tokens_per_block,
      .kv_pools = setup.pools,
      .max_seq_len = draft.max_seq_len,
      .max_slices = draft.max_slices,
      .max_tokens = draft.max_tokens,
      .max_outputs = draft.max_slices,
      .max_block_copies = draft.max_slices * static_cast<std::int32_t>(setup.pools.size()),
      .max_short_length = setup.max_short_length,
      .state_pool = draft.state_pool};
  for (KvPoolInfo& pool : info.kv_pools) pool.num_blocks = draft.num_blocks;
  return std::make_unique<FakeRunner>(info, RunnerHooks{[](const Batch&) {}, draft.on_collect},
                                      draft.wrong_every);
}

}  // namespace

Setup at_each_depth() {
  Setup setup;
  SUBCASE("one step in flight") { setup.steps_in_flight = 1; }
  SUBCASE("two steps in flight") { setup.steps_in_flight = 2; }
  return setup;
}

Tokens prompt_of(std::int32_t length, std::int32_t kind) {
  Tokens tokens = {kind};
  while (std::ssize(tokens) < length) {
    tokens.push_back(static_cast<TokenId>(mix_bits(kind * 1000 + tokens.size()) % kPoisonToken));
  }
  return tokens;
}

Request request_for(Tokens prompt, std::int32_t max_tokens) {
  return {.input_token_ids = std::move(prompt), .max_tokens = max_tokens};
}

void ban_and_favour(const NextLogits& next) {
  for (std::size_t beam = 0; beam < next.tokens.size(); ++beam) {
    std::uint64_t hash = 0;
    for (const TokenId token : next.tokens[beam]) hash = mix_bits(hash + token);
    const std::span<float> row = next.logits.subspan(beam * kVocabSize, kVocabSize);
    row[hash % kPoisonToken] += 1.5F;
    row[mix_bits(hash) % kPoisonToken] = -INFINITY;
  }
}

Harness::Harness(const Setup& setup) : setup_(setup) {
  const RunnerInfo info{
      .vocab_size = kVocabSize,
      .tokens_per_block = setup.tokens_per_block,
      .kv_pools = setup.pools,
      .max_seq_len = setup.max_seq_len,
      .max_slices = setup.max_slices,
      .max_tokens = setup.max_tokens,
      .max_outputs = setup.max_outputs,
      .max_block_copies = setup.max_slices * static_cast<std::int32_t>(setup.pools.size()),
      .max_steps_in_flight = setup.steps_in_flight,
      .max_short_length = setup.max_short_length,
      .state_pool = setup.state_pool,
      .max_rows_ahead = setup.max_rows_ahead,
      .draft_head = setup.draft_head};
  RunnerHooks hooks;
  hooks.on_submit = [this](const Batch& batch) {
    batches_.push_back(batch);
    run_actions(submit_actions_, static_cast<std::int32_t>(batches_.size()));
  };
  hooks.on_collect = [this] { run_actions(collect_actions_, ++num_collected_); };
  auto runner = std::make_unique<FakeRunner>(info, hooks);
  runner_ = runner.get();
  setup_.config.guided_decoding_config = {
      .library = FAKE_LLGUIDANCE,
      .tokenizer_str = R"({"decoder": {"type": "ByteLevel"}, "model": {"vocab": {}}})",
      .stop_token_ids = {kDefaultEndId}};
  executor_ = std::make_unique<Executor>(draft_runner_for(setup), std::move(runner), setup_.config);
}

std::vector<RequestId> Harness::enqueue_all(const std::vector<Request>& requests) {
  const std::lock_guard lock(mutex_);
  std::vector<RequestId> ids = executor_->enqueue_requests(requests);
  for (std::size_t i = 0; i < ids.size(); ++i) outcomes_[ids[i]].request = requests[i];
  return ids;
}

void Harness::at_submit(std::int32_t step, std::function<void()> action) {
  const std::lock_guard lock(mutex_);
  submit_actions_.emplace(step, std::move(action));
}

void Harness::at_collect(std::int32_t step, std::function<void()> action) {
  const std::lock_guard lock(mutex_);
  collect_actions_.emplace(step, std::move(action));
}

void Harness::run_actions(Actions& actions, std::int32_t step) {
  std::unique_lock lock(mutex_);
  while (!actions.empty() && actions.begin()->first <= step) {
    const auto action = actions.extract(actions.begin());
    lock.unlock();
    action.mapped()();
    lock.lock();
  }
}

bool Harness::all_ended() {
  const std::lock_guard lock(mutex_);
  return num_ended_ == std::ssize(outcomes_);
}

void Harness::record(const Response& response) {
  const std::lock_guard lock(mutex_);
  Outcome& outcome = outcomes_.at(response.request_id);
  REQUIRE_FALSE(outcome.place.has_value());
  REQUIRE(response.client_id == outcome.request.client_id);
  if (response.result.is_final) outcome.place = num_ended_++;
  outcome.error = response.error;
  outcome.error_kind = response.error_kind;
  if (response.error) {
    REQUIRE(response.result.is_final);
    REQUIRE_MESSAGE(response.error->find("broken rule") == std::string::npos, *response.error);
    return;
  }
  if (outcome.request.sampling_config.beam_width > 1) {
    outcome.searches.push_back(response.result);
    return;
  }
  outcome.sequences.resize(outcome.request.sampling_config.num_return_sequences.value_or(1));
  join(outcome.request, response.result, outcome.sequences.at(response.result.sequence_index));
  REQUIRE(response.result.is_final == std::ranges::all_of(outcome.sequences, [](const auto& one) {
            return one.last.is_sequence_final;
          }));
}

void Harness::finish() {
  while (!all_ended()) {
    const std::vector<Response> responses = executor_->await_responses(kPatience);
    REQUIRE_MESSAGE(!responses.empty(), "a request hangs");
    for (const Response& response : responses) record(response);
  }
  REQUIRE(executor_->get_num_responses_ready() == 0);
  extend(stats_, executor_->get_latest_iteration_stats());
  if (stats_.empty()) return;  // every request so far was refused
  const IterationStats& idle = stats_.back();
  REQUIRE(idle.kv_cache_stats.used_num_blocks == 0);
  REQUIRE(idle.kv_cache_stats.free_num_blocks == idle.kv_cache_stats.max_num_blocks);
  REQUIRE(idle.kv_cache_stats.used_num_state_slots == 0);
  REQUIRE(idle.num_active_requests == 0);
  REQUIRE(idle.num_queued_requests == 0);
}

const Outcome& Harness::run(const Request& request) {
  const RequestId id = enqueue(request);
  finish();
  check_against_solo(id);
  return outcome(id);
}

void Harness::check_against_solo(RequestId id) const {
  CAPTURE(id);
  const Request& request = outcome(id).request;
  const std::vector<SequenceRecord>& sequences = outcome(id).sequences;
  const std::optional<std::string>& error = outcome(id).error;
  const std::string error_text = error.value_or("none");
  CAPTURE(error_text);
  if (request.sampling_config.beam_width > 1) {
    const std::int32_t longest = executor_->limits().max_seq_len;
    check_search(outcome(id), search_solo(request, setup_.pools, longest, setup_.max_short_length));
    const SoloRun solo = run_solo(request, 0, setup_.pools, longest, setup_.max_short_length);
    if (error || solo.fails) return;
    const Result& first = outcome(id).searches.front();
    check_prompt_output(request.output_config, {.first = first, .last = first}, solo);
    return;
  }
  bool solo_fails = false;
  for (std::int32_t i = 0; i < request.sampling_config.num_return_sequences.value_or(1); ++i) {
    const SoloRun solo = run_solo(request, i, setup_.pools, executor_->limits().max_seq_len,
                                  setup_.max_short_length);
    solo_fails |= solo.fails;
    if (error) continue;
    if (solo.fails) {
      const FinishReason reason = sequences[i].last.finish_reason;
      REQUIRE((reason == FinishReason::kCancelled || reason == FinishReason::kTimedOut));
      continue;
    }
    check_generation(request.output_config, sequences[i], solo);
    check_prompt_output(request.output_config, sequences[i], solo);
  }
  REQUIRE((!error || solo_fails));
}

void Harness::check_all_against_solo() const {
  for (const auto& [id, unused] : outcomes_) check_against_solo(id);
}

std::int32_t Harness::total(std::int32_t InflightBatchingStats::* field) const {
  std::int32_t sum = 0;
  for (const IterationStats& iteration : stats_) sum += iteration.inflight_batching_stats.*field;
  return sum;
}

}  // namespace trtstack::testing
