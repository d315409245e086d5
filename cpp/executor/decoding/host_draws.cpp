#include "executor/decoding/host_draws.h"

#include <algorithm>
#include <exception>
#include <limits>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <utility>

#include "executor/decoding/beam_search.h"
#include "executor/decoding/host_sampler.h"
#include "executor/guided/guide.h"
#include "executor/steps/step_results.h"

namespace trtstack {
namespace {

// What the call threw, if anything.
template <typename Call>
std::optional<std::string> failure_of(const Call& call) {
  try {
    call();
    return {};
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "unknown error";
  }
}

}  // namespace

HostDraws::HostDraws(LogitsPostProcessorBatched batched, std::int32_t vocab_size,
                     Scheduler& scheduler, RequestTable& requests)
    : batched_(std::move(batched)),
      vocab_size_(vocab_size),
      scheduler_(scheduler),
      requests_(requests) {}

StepResult HostDraws::process(const PlannedStep& step, StepResult result) {
  choices_.clear();
  if (step.host_draws.empty()) return result;
  for (const HostDraw& draw : step.host_draws) gather(draw, result);
  run_processors();
  samples_.assign(result.samples.begin(), result.samples.end());
  for (Choice& choice : choices_) {
    if (choice.sequence->request->beams == nullptr && !choice.has_ended()) draw_token(choice);
  }
  result.samples = samples_;
  return result;
}

// A draw that failed is left to apply_results.
void HostDraws::gather(const HostDraw& draw, const StepResult& result) {
  Sequence& sequence = *draw.sequence;
  const SampledToken best = result.samples[draw.sample];
  if (sequence.phase == Phase::kEnded || best.status != SampleStatus::kOk) return;
  const auto row = [&] {
    return result.logits.subspan(draw.logits_row * vocab_size_, vocab_size_);
  };
  BeamSearch* search = sequence.request->beams.get();
  if (search == nullptr) {
    choices_.push_back({&sequence, draw.sample, {row()}, {sequence.tokens}});
    return;
  }
  const auto top = result.alternatives.subspan(draw.first_alternative, search->num_alternatives());
  BeamSearch::Draw kept{.best = best, .likeliest = {top.begin(), top.end()}};
  if (search->needs_logits()) {
    kept.logits = std::make_shared<const std::vector<float>>(row().begin(), row().end());
  }
  if (!search->take(sequence, std::move(kept))) return;
  Choice& choice = choices_.emplace_back();
  choice.sequence = &sequence;
  if (!sequence.request->has_processor()) return;
  for (const Sequence* beam : search->running()) {
    choice.rows.push_back(search->logits_of(*beam));
    choice.tokens.emplace_back(beam->tokens);
  }
}

NextLogits HostDraws::Choice::fresh_logits() {
  edited.clear();
  for (const auto row : rows) edited.insert(edited.end(), row.begin(), row.end());
  return {sequence->request->id, sequence->request->spec.client_id, tokens, edited};
}

void HostDraws::run_processors() {
  std::vector<Choice*> batch;
  std::vector<NextLogits> logits;
  for (Choice& choice : choices_) {
    const RequestState& request = *choice.sequence->request;
    if (request.spec.logits_post_processor) {
      run_alone(choice);
    } else if (request.has_processor()) {
      batch.push_back(&choice);
    }
  }
  if (batch.size() > 1) {
    for (Choice* choice : batch) logits.push_back(choice->fresh_logits());
    if (!failure_of([&] { batched_(logits); })) batch.clear();
  }
  for (Choice* choice : batch) run_alone(*choice);

  const auto is_usable = [](float logit) { return logit < std::numeric_limits<float>::infinity(); };
  for (const Choice& choice : choices_) {
    if (choice.has_ended() || std::ranges::all_of(choice.edited, is_usable)) continue;
    requests_.fail(*choice.sequence->request,
                   {ErrorKind::kRefused, "the logits processor left a logit at NaN or +infinity"},
                   KvFate::kKeep);
  }
}

void HostDraws::run_alone(Choice& choice) {
  if (choice.has_ended()) return;
  RequestState& request = *choice.sequence->request;
  const auto failure = failure_of([&] {
    const NextLogits logits = choice.fresh_logits();
    if (request.spec.logits_post_processor) {
      request.spec.logits_post_processor(logits);
    } else {
      batched_(std::span(&logits, 1));
    }
  });
  if (!failure) return;
  requests_.fail(request, {ErrorKind::kRefused, "the logits processor failed: " + *failure},
                 KvFate::kKeep);
}

void HostDraws::draw_token(Choice& choice) {
  const Sequence& sequence = *choice.sequence;
  scratch_.clear();
  sequence.sampling.add_draw(
      {.tokens = sequence.tokens,
       .mask = sequence.guide != nullptr ? &sequence.guide->mask(0) : nullptr},
      0, scratch_);
  SampledToken& sample = samples_[choice.sample];
  if (const std::optional<TokenId> token = sample_on_host(choice.edited, scratch_)) {
    const std::span<const float> row = choice.rows.front();
    sample = {.token = *token, .log_prob = log_prob_of(row[*token], row, sample)};
  } else {
    sample = {.status = SampleStatus::kNoTokenAllowed};
  }
}

void HostDraws::advance_beams() {
  for (const Choice& choice : choices_) {
    RequestState& request = *choice.sequence->request;
    if (request.beams == nullptr || choice.has_ended()) continue;
    try {
      advance(choice);
    } catch (const std::bad_alloc&) {
      requests_.fail(request, {ErrorKind::kFailed, "there is not enough host memory for the beams"},
                     KvFate::kKeep);
    }
  }
  choices_.clear();
}

void HostDraws::advance(const Choice& choice) {
  RequestState& request = *choice.sequence->request;
  const std::vector<Branch> branches = request.beams->advance(choice.edited);
  if (!branches.empty()) {
    scheduler_.branch(request, branches);
    requests_.report(*choice.sequence, FinishReason::kNotFinished);
  } else if (request.beams->has_ended_beams()) {
    requests_.report(*choice.sequence, FinishReason::kLength);
  } else {
    fail_request(request, SampleStatus::kNoTokenAllowed, choice.sequence->length(), requests_);
  }
}

}  // namespace trtstack
