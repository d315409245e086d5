#include "executor/requests/sequence.h"

#include <algorithm>
#include <string>
#include <tuple>
#include <utility>

#include "executor/guided/guide.h"

namespace trtstack {
namespace {

bool wants_bare_tokens(const Request& request) {
  const OutputConfig& config = request.output_config;
  return !(request.return_all_generated_tokens || config.return_log_probs || config.top_log_probs ||
           config.return_generation_logits || config.return_perf_metrics);
}

}  // namespace

std::int32_t Sequence::num_generated() const {
  return std::max(0, length() - request->prompt_length());
}

bool Sequence::awaits_mask() const { return guide != nullptr && !guide->is_ready(); }

const Tokens& Sequence::keys() {
  if (request->images == nullptr || tokens.empty()) return tokens;
  if (image_keys.empty()) image_keys = request->images->keys();
  image_keys.resize(request->prompt_length());
  image_keys.insert(image_keys.end(), tokens.begin() + request->prompt_length(), tokens.end());
  return image_keys;
}

std::int32_t Sequence::computable(std::int32_t wanted) const {
  if (request->images == nullptr) return wanted;
  const PromptImages& images = *request->images;
  const std::int32_t start = kv.length();
  std::int32_t end = start + wanted;
  for (const PromptImages::Place& place : images.between(start, end)) {
    if (image_features[images.index_of(place)] == nullptr) end = std::min(end, place.first);
  }
  return std::max(0, images.last_cut(end) - start);
}

void Sequence::prepare() {
  if (!tokens.empty()) return;
  tokens = request->spec.input_token_ids;
  image_features.resize(request->spec.images.size());
  max_length = length() + request->spec.max_tokens;
  sampling = SamplingState(request->spec, request->rules, index);
  if (request->grammar != nullptr) {
    guide = std::make_shared<Guide>(request->grammar, request->rules.end_ids);
  }
}

RequestState::RequestState(RequestId request_id, Request admitted, bool enable_block_reuse)
    : id(request_id),
      spec(std::move(admitted)),
      rules(spec),
      streams_bare_tokens(wants_bare_tokens(spec)),
      draws_on_host(spec.sampling_config.beam_width > 1 || has_processor()),
      sequences(std::max(spec.sampling_config.num_return_sequences.value_or(1),
                         spec.sampling_config.beam_width)) {
  const bool has_beams = spec.sampling_config.beam_width > 1;
  for (Sequence& sequence : sequences) {
    sequence.request = this;
    sequence.index = num_unfinished++;
    sequence.is_waiting = has_beams && sequence.index > 0;
  }
  num_silent = has_beams ? 1 : num_unfinished;

  if (enable_block_reuse) {
    scope = "salt:" + spec.cache_salt;
  } else if (sequences.size() > 1) {
    scope = "request:" + std::to_string(id);
    owns_scope = true;
  }

  if (spec.output_config.return_context_logits) {
    prompt_output.rows_wanted = prompt_length();
  } else if (spec.output_config.prompt_log_probs) {
    prompt_output.rows_wanted = prompt_length() - 1;
  }

  metrics.arrival_time = Clock::now();
  if (spec.allotted_time) deadline = time_after(metrics.arrival_time, *spec.allotted_time);
}

CacheScope RequestState::scope_of(bool is_long) const {
  return scope && is_long ? "long:" + *scope : scope;
}

std::optional<KvCacheOwner> owner_of(std::string_view scope) {
  const auto take = [&](std::string_view prefix) {
    const bool has_it = scope.starts_with(prefix);
    if (has_it) scope.remove_prefix(prefix.size());
    return has_it;
  };
  take("long:");
  KvCacheOwner owner;
  if (take("adapter:")) {
    owner.lora_id =
        std::stoull(std::string(scope.substr(0, 2 * sizeof(std::uint64_t))), nullptr, 16);
    scope.remove_prefix(scope.find(':') + 1);
  }
  if (!take("salt:")) return {};
  owner.cache_salt = scope;
  return owner;
}

bool RunsBefore::operator()(const Sequence* a, const Sequence* b) const {
  return std::tie(b->request->spec.priority, a->request->id, a->index) <
         std::tie(a->request->spec.priority, b->request->id, b->index);
}

}  // namespace trtstack
