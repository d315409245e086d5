#include "executor/requests/responses.h"

#include <utility>

#include "executor/decoding/beam_search.h"

namespace trtstack {
namespace {

void write_tokens(Sequence& sequence, std::int32_t vocab_size, Result& result) {
  const Request& spec = sequence.request->spec;
  const OutputConfig& config = spec.output_config;
  SequenceOutput& output = sequence.output;

  const std::int32_t num_generated = sequence.num_generated();
  if (!spec.streaming && !config.exclude_input_from_output) {
    output.tokens.append(spec.input_token_ids);
  }
  output.tokens.append(TokenSpan(sequence.tokens).last(num_generated - output.num_sent));
  output.num_sent = num_generated;
  result.end_token = output.end_token;
  result.decoding_iter = num_generated + (output.end_token ? 1 : 0);

  const bool resent = spec.return_all_generated_tokens && !result.is_sequence_final;
  result.output_token_ids = output.tokens.hand_out(resent);
  if (config.top_log_probs) result.scored_tokens = output.scored_tokens.hand_out(resent);
  if (config.return_generation_logits) {
    result.generation_logits = Logits{vocab_size, output.logits.hand_out(resent)};
  }
  if (config.return_log_probs) {
    result.log_probs = output.log_probs.hand_out(!result.is_sequence_final);
    result.cum_log_prob = output.cum_log_prob;
  }
}

// A sequence that ends before the prompt has been computed gets none of it, rather than a part.
void write_prompt_output(RequestState& request, std::int32_t vocab_size, Result& result) {
  const bool needed_again = --request.num_silent > 0;
  PromptOutput& prompt = request.prompt_output;
  if (!prompt.is_complete()) return;
  if (request.spec.output_config.prompt_log_probs) {
    result.scored_prompt = prompt.scores.hand_out(needed_again);
  }
  if (request.spec.output_config.return_context_logits) {
    result.context_logits = Logits{vocab_size, prompt.logits.hand_out(needed_again)};
  }
}

RequestPerfMetrics perf_metrics(const Sequence& sequence) {
  RequestPerfMetrics metrics = sequence.request->metrics;
  const BlockCounts& blocks = sequence.kv.counts();
  metrics.num_total_allocated_blocks = blocks.allocated + blocks.shared;
  metrics.num_new_allocated_blocks = blocks.allocated;
  metrics.num_reused_blocks = blocks.reused;
  metrics.num_missed_blocks = blocks.missed;
  return metrics;
}

void write_beams(const BeamSearch& search, Result& result) {
  result.beams = search.results(result.finish_reason);
  for (Result& beam : result.beams) {
    beam.is_sequence_final = result.is_final;
    beam.num_cached_tokens = result.num_cached_tokens;
  }
  result.beams.back().is_final = result.is_final;
  const Result& best = result.beams.front();
  result.output_token_ids = best.output_token_ids;
  result.decoding_iter = best.decoding_iter;
  if (result.finish_reason != FinishReason::kLength) return;  // it is running, or was cut off
  result.finish_reason = best.finish_reason;
  result.end_token = best.end_token;
}

Response whole_response(Sequence& sequence, FinishReason reason, std::int32_t vocab_size) {
  RequestState& request = *sequence.request;
  Response response{.request_id = request.id, .client_id = request.spec.client_id};
  Result& result = response.result;
  result.is_final = request.num_unfinished == 0;
  result.is_sequence_final = reason != FinishReason::kNotFinished;
  result.sequence_index = sequence.index;
  result.finish_reason = reason;
  result.num_cached_tokens = request.num_cached_tokens;
  if (request.beams != nullptr) {
    write_beams(*request.beams, result);
  } else {
    write_tokens(sequence, vocab_size, result);
  }
  if (!std::exchange(sequence.output.has_responded, true)) {
    write_prompt_output(request, vocab_size, result);
    const RequestPerfMetrics& times = request.metrics;
    if (times.first_scheduled_time) {
      result.queue_seconds = Seconds(*times.first_scheduled_time - times.arrival_time).count();
    }
  }
  if (request.spec.output_config.return_perf_metrics) result.perf_metrics = perf_metrics(sequence);
  return response;
}

}  // namespace

Update next_update(Sequence& sequence, FinishReason reason, std::int32_t vocab_size) {
  RequestState& request = *sequence.request;
  if (request.beams != nullptr) {
    return Update::of(whole_response(request.sequences.front(), reason, vocab_size));
  }
  if (reason != FinishReason::kNotFinished || !request.streams_bare_tokens ||
      !sequence.output.has_responded) {
    return Update::of(whole_response(sequence, reason, vocab_size));
  }
  return {.request_id = request.id,
          .client_id = request.spec.client_id,
          .sequence_index = sequence.index,
          .token = sequence.tokens.back(),
          .decoding_iter = ++sequence.output.num_sent,
          .num_cached_tokens = request.num_cached_tokens};
}

Update error_update(RequestId id, std::optional<std::uint64_t> client_id, RequestError error) {
  return Update::of({.request_id = id,
                     .client_id = client_id,
                     .error = std::move(error.message),
                     .error_kind = error.kind,
                     .result = {.is_final = true, .is_sequence_final = true}});
}

}  // namespace trtstack
