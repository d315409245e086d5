#include "executor/steps/step_results.h"

#include <algorithm>
#include <cstddef>
#include <new>
#include <optional>
#include <span>
#include <string>

#include "executor/steps/cache_warming.h"

namespace trtstack {
namespace {

// Walks one slice's part of a step's results, in the order that build_batch asked for them.
class SliceReader {
 public:
  struct Sample {
    SampledToken drawn;
    std::span<const Alternative> alternatives;
  };

  SliceReader(const StepSlice& slice, const StepResult& result, std::int32_t vocab_size)
      : result_(result),
        vocab_size_(vocab_size),
        sample_(slice.first_sample),
        alternative_(slice.first_alternative),
        first_logits_row_(slice.first_logits_row) {}

  Sample next_sample(std::int32_t num_alternatives) {
    const auto alternatives = result_.alternatives.subspan(alternative_, num_alternatives);
    alternative_ += alternatives.size();
    return {result_.samples[sample_++], alternatives};
  }

  // `row` counts the slice's returned rows.
  void append_logits(std::size_t row, GrowingArray<float>& out) const {
    out.append(result_.logits.subspan((first_logits_row_ + row) * vocab_size_, vocab_size_));
  }

 private:
  const StepResult& result_;
  std::size_t vocab_size_;
  std::size_t sample_;
  std::size_t alternative_;
  std::size_t first_logits_row_;
};

ScoredToken to_scored(const SliceReader::Sample& sample) {
  ScoredToken scored{.chosen = {sample.drawn.token, sample.drawn.log_prob}};
  scored.top.reserve(sample.alternatives.size());
  for (const auto& [token, log_prob] : sample.alternatives) scored.top.push_back({token, log_prob});
  return scored;
}

// Two sequences of a request may compute the same row; the first to arrive is kept.
SampleStatus read_prompt_rows(const StepSlice& slice, SliceReader& reader) {
  RequestState& request = *slice.sequence->request;
  const OutputConfig& config = request.spec.output_config;
  PromptOutput& prompt = request.prompt_output;
  for (std::int32_t row = slice.first_prompt_row; row < slice.end_prompt_row; ++row) {
    const bool is_new = row == prompt.rows_done;
    if (config.prompt_log_probs && row + 1 < request.prompt_length()) {
      const auto sample = reader.next_sample(*config.prompt_log_probs);
      if (sample.drawn.status != SampleStatus::kOk) return sample.drawn.status;
      if (is_new) prompt.scores.push_back(to_scored(sample));
    }
    if (!is_new) continue;
    if (config.return_context_logits) {
      reader.append_logits(row - slice.first_prompt_row, prompt.logits);
    }
    ++prompt.rows_done;
  }
  return SampleStatus::kOk;
}

// With context logits, a slice that has prompt rows draws from the last of them.
std::int32_t logits_row_of_draw(const StepSlice& slice) {
  if (!slice.sequence->request->spec.output_config.return_context_logits) return 0;
  return std::max(0, slice.end_prompt_row - slice.first_prompt_row - 1);
}

FinishReason accept_token(Sequence& sequence, const SliceReader::Sample& sample,
                          const SliceReader& reader, std::int32_t logits_row) {
  const Request& spec = sequence.request->spec;
  SequenceOutput& output = sequence.output;
  const TokenId token = sample.drawn.token;

  if (spec.output_config.top_log_probs) output.scored_tokens.push_back(to_scored(sample));
  if (sequence.request->rules.is_end(token)) {
    output.end_token = token;
    return FinishReason::kEndId;
  }
  sequence.tokens.push_back(token);
  sequence.sampling.count_generated(token);
  if (spec.output_config.return_log_probs) {
    output.log_probs.push_back(sample.drawn.log_prob);
    output.cum_log_prob += sample.drawn.log_prob;
  }
  if (spec.output_config.return_generation_logits) {
    reader.append_logits(logits_row, output.logits);
  }
  if (sequence.sampling.reached_stop_word(sequence.tokens)) return FinishReason::kStopWords;
  return sequence.length() == sequence.max_length ? FinishReason::kLength
                                                  : FinishReason::kNotFinished;
}

// This is also the verifier of drafts: a draw counts only if each draft before it is the very token
// that was drawn at its position.
void apply_slice(StepSlice& slice, TokenSpan drafts, SliceReader reader, Clock::time_point now,
                 KvCache& cache, RequestTable& requests) {
  Sequence& sequence = *slice.sequence;
  RequestState& request = *sequence.request;
  SampleStatus status = read_prompt_rows(slice, reader);
  if (slice.draws) --sequence.draws_in_flight;
  sequence.drafts_in_flight -= slice.num_drafts;
  request.metrics.total_draft_tokens += slice.num_drafts;

  for (std::int32_t length = slice.end - slice.num_drafts;; ++length, ++slice.num_accepted) {
    SliceReader::Sample draw;
    if (status == SampleStatus::kOk && slice.draws) {
      draw = reader.next_sample(request.spec.output_config.top_log_probs.value_or(0));
      status = draw.drawn.status;
    }
    if (status != SampleStatus::kOk) {
      fail_request(request, status, length, requests);
      return;
    }
    cache.commit(sequence.kv, TokenSpan(sequence.keys()).first(length));
    if (length == sequence.context_length) {
      const bool has_siblings = request.sequences.size() > 1;
      cache.publish_tail(sequence.kv, sequence.keys(),
                         has_siblings ? std::optional(request.id) : std::nullopt);
    }
    if (!slice.draws) return;

    if (!request.metrics.first_token_time) request.metrics.first_token_time = now;
    request.metrics.last_token_time = now;
    if (request.beams != nullptr) return;
    const std::int32_t logits_row = logits_row_of_draw(slice) + slice.num_accepted;
    requests.report(sequence, accept_token(sequence, draw, reader, logits_row));
    if (length == slice.end || sequence.phase == Phase::kEnded) return;
    if (draw.drawn.token != drafts[slice.num_accepted]) {
      cache.drop_drafts(sequence.kv, length, slice.end);
      return;
    }
    ++request.metrics.total_accepted_draft_tokens;
  }
}

}  // namespace

void fail_request(RequestState& request, SampleStatus status, std::int32_t length,
                  RequestTable& requests) {
  const std::string where = " after " + std::to_string(length) + " tokens";
  if (status == SampleStatus::kNonFiniteLogits) {
    requests.fail(request,
                  {ErrorKind::kFailed,
                   "the model's logits were NaN or infinite" + where +
                       "; if the engine is float16, the model may need bfloat16 or float32"},
                  KvFate::kDiscard);
  } else {
    std::string causes = request.grammar != nullptr ? "guided_decoding_params, " : "";
    if (request.has_processor()) causes += "the logits processor, ";
    if (request.spec.sampling_config.no_repeat_ngram_size) causes += "no_repeat_ngram_size, ";
    requests.fail(request,
                  {ErrorKind::kRefused,
                   causes + "logit_bias, bad_words and min_tokens allow no token" + where},
                  KvFate::kKeep);
  }
}

void apply_results(PlannedStep& step, const StepResult& result, std::int32_t vocab_size,
                   KvCache& cache, RequestTable& requests) {
  cache.step_collected(step.id);
  const Clock::time_point now = Clock::now();
  for (std::span rest = step.slices; !rest.empty(); rest = rest.subspan(1)) {
    warm_cache_ahead(rest);
    StepSlice& slice = rest.front();
    if (slice.sequence->phase == Phase::kEnded) continue;
    try {
      apply_slice(slice, step.drafts_of(slice), SliceReader(slice, result, vocab_size), now, cache,
                  requests);
    } catch (const std::bad_alloc&) {
      requests.fail(*slice.sequence->request,
                    {ErrorKind::kFailed,
                     "there is not enough host memory for the logits and scores asked for"},
                    KvFate::kKeep);
    }
    step.num_accepted += slice.num_accepted;
  }
  if (const std::int32_t decoding = step.stats.num_gen_requests; decoding > 0) {
    step.stats.avg_num_decoded_tokens_per_iter =
        static_cast<float>(decoding + step.num_accepted) / static_cast<float>(decoding);
  }
}

}  // namespace trtstack
