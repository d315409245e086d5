#include "executor/decoding/beam_search.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <tuple>
#include <utility>

namespace trtstack {
namespace {

constexpr float kNoChance = -std::numeric_limits<float>::infinity();

// Whether anything but min_tokens can change the order of a beam's tokens.
bool reorders_tokens(const RequestState& request) {
  const SamplingConfig& config = request.spec.sampling_config;
  return request.has_processor() || !request.rules.adjustments.empty() ||
         !request.rules.bad_phrases.empty() || config.no_repeat_ngram_size ||
         config.presence_penalty.value_or(0) != 0 || config.frequency_penalty.value_or(0) != 0;
}

}  // namespace

// Of the continuations that it is offered, keeps the best `width` that end on an end id or a stop
// word, and the best `width` that do not. So no number of stop words makes it longer.
class BeamSearch::Shortlist {
 public:
  struct Entry {
    float sum = 0;
    std::int32_t rank = 0;  // of the beam that it continues
    TokenId token = 0;
    FinishReason reason = FinishReason::kNotFinished;

    bool operator<(const Entry& other) const {
      return std::tie(other.sum, rank, token) < std::tie(sum, other.rank, other.token);
    }
  };

  explicit Shortlist(const BeamSearch& search) : search_(search) {}

  void offer(float sum, std::int32_t rank, TokenId token) {
    if (!(sum >= floor_)) return;
    const FinishReason reason = search_.reason_to_stop(*search_.running_[rank].sequence, token);
    std::vector<Entry>& entries = reason == FinishReason::kNotFinished ? going_on_ : stopping_;
    entries.push_back({sum, rank, token, reason});
    if (std::ssize(entries) < std::ptrdiff_t{2} * search_.width_) return;
    const auto last = entries.begin() + (search_.width_ - 1);
    std::nth_element(entries.begin(), last, entries.end());
    if (reason == FinishReason::kNotFinished) floor_ = last->sum;
    entries.resize(search_.width_);
  }

  std::vector<Entry> best_first() const {
    std::vector<Entry> all = going_on_;
    all.insert(all.end(), stopping_.begin(), stopping_.end());
    std::sort(all.begin(), all.end());
    return all;
  }

 private:
  const BeamSearch& search_;
  float floor_ = std::numeric_limits<float>::lowest();
  std::vector<Entry> going_on_;
  std::vector<Entry> stopping_;
};

BeamSearch::BeamSearch(RequestState& request, std::int32_t vocab_size)
    : request_(request),
      vocab_size_(vocab_size),
      width_(request.spec.sampling_config.beam_width),
      most_endings_(static_cast<std::int32_t>(std::min<std::size_t>(
          request.rules.end_ids.size() + request.spec.stop_words.size(), vocab_size))),
      reads_rows_(width_ + most_endings_ > std::min(kMaxAlternatives, vocab_size) ||
                  reorders_tokens(request)),
      running_{{.sequence = &request.sequences.front()}},
      draws_(width_) {}

std::int32_t BeamSearch::num_alternatives() const {
  return std::max(reads_rows_ ? 0 : width_ + most_endings_,
                  request_.spec.output_config.top_log_probs.value_or(0));
}

bool BeamSearch::needs_logits() const {
  return reads_rows_ || request_.spec.output_config.return_generation_logits;
}

bool BeamSearch::take(Sequence& beam, Draw draw) {
  draws_[beam.index] = std::move(draw);
  beam.is_waiting = true;
  return ++num_drawn_ == std::ssize(running_);
}

std::vector<const Sequence*> BeamSearch::running() const {
  std::vector<const Sequence*> sequences;
  sequences.reserve(running_.size());
  for (const Beam& beam : running_) sequences.push_back(beam.sequence);
  return sequences;
}

// Of all continuations, one that ends counts only among the best `width_`. The best `width_` of the
// others go on.
std::vector<Branch> BeamSearch::advance(std::span<const float> edited) {
  Shortlist shortlist(*this);
  const std::size_t row = edited.size() / running_.size();
  for (std::int32_t rank = 0; rank < std::ssize(running_); ++rank) {
    offer_tokens(rank, edited.subspan(rank * row, row), shortlist);
  }

  ++length_;
  std::vector<Beam> next;
  std::int32_t place = 0;
  for (auto [sum, rank, token, reason] : shortlist.best_first()) {
    if (reason == FinishReason::kNotFinished && length_ == request_.spec.max_tokens) {
      reason = FinishReason::kLength;
    }
    if (reason == FinishReason::kNotFinished) {
      next.push_back(extend(running_[rank], token, sum));
    } else if (place < width_) {
      ended_.emplace_back(extend(running_[rank], token, sum)).reason = reason;
    }
    ++place;
    if (std::ssize(next) == width_) break;
  }
  sort_by_score(ended_);
  if (std::ssize(ended_) > width_) ended_.resize(width_);
  running_ = std::move(next);
  num_drawn_ = 0;
  if (!can_improve()) running_.clear();
  return assign_sequences();
}

// As in transformers, bias and penalties apply to log-probabilities, which are not normalized
// again.
void BeamSearch::offer_tokens(std::int32_t rank, std::span<const float> edited,
                              Shortlist& shortlist) {
  const Beam& beam = running_[rank];
  const Draw& draw = draws_[beam.sequence->index];
  scratch_.clear();
  beam.sequence->sampling.add_draw({.tokens = beam.sequence->tokens}, 0, scratch_);
  const Adjustments& adjustments = scratch_.adjustments;
  if (!reads_rows_) {  // so the adjustments are bans
    for (const auto& [token, log_prob] : std::span(draw.likeliest).first(width_ + most_endings_)) {
      if (std::ranges::binary_search(adjustments, token, {}, &TokenAdjustment::token)) continue;
      shortlist.offer(beam.sum + log_prob, rank, token);
    }
    return;
  }
  const std::span<const float> logits = *draw.logits;
  log_probs_.resize(vocab_size_);
  std::ranges::transform(edited.empty() ? logits : edited, log_probs_.begin(),
                         [&](float logit) { return log_prob_of(logit, logits, draw.best); });
  for (const TokenAdjustment& adjustment : adjustments) {
    float& log_prob = log_probs_[adjustment.token];
    log_prob = adjust_logit(log_prob, adjustment, scratch_.samples.front());
  }
  for (TokenId token = 0; token < vocab_size_; ++token) {
    shortlist.offer(beam.sum + log_probs_[token], rank, token);
  }
}

FinishReason BeamSearch::reason_to_stop(Sequence& beam, TokenId token) const {
  if (request_.rules.is_end(token)) return FinishReason::kEndId;
  beam.tokens.push_back(token);
  const bool stops = beam.sampling.reached_stop_word(beam.tokens);
  beam.tokens.pop_back();
  return stops ? FinishReason::kStopWords : FinishReason::kNotFinished;
}

// Until assign_sequences(), its sequence is its parent's.
BeamSearch::Beam BeamSearch::extend(const Beam& parent, TokenId token, float sum) {
  const Draw& draw = draws_[parent.sequence->index];
  const OutputConfig& config = request_.spec.output_config;
  const float log_prob =
      reads_rows_ ? log_prob_of((*draw.logits)[token], *draw.logits, draw.best)
                  : std::ranges::find(draw.likeliest, token, &Alternative::token)->log_prob;
  Node node{.parent = parent.node, .scored = {.chosen = {token, log_prob}}};
  for (const Alternative& top : std::span(draw.likeliest).first(config.top_log_probs.value_or(0))) {
    node.scored.top.push_back({top.token, top.log_prob});
  }
  if (config.return_generation_logits) node.logits = draw.logits;
  nodes_.push_back(std::move(node));
  return {.node = static_cast<std::int32_t>(nodes_.size()) - 1,
          .sum = sum,
          .score = score_of(sum, length_),
          .sequence = parent.sequence};
}

double BeamSearch::score_of(float sum, std::int32_t length) const {
  return sum / std::pow(length, double{request_.spec.sampling_config.length_penalty.value_or(0)});
}

bool BeamSearch::can_improve() const {
  if (running_.empty()) return false;
  if (std::ssize(ended_) < width_) return true;
  const SamplingConfig& config = request_.spec.sampling_config;
  const std::int32_t early_stopping = config.early_stopping.value_or(1);
  if (early_stopping == 1) return false;
  const bool gains_by_length = early_stopping != 0 && config.length_penalty.value_or(0) > 0;
  return score_of(running_.front().sum, gains_by_length ? request_.spec.max_tokens : length_) >
         ended_.back().score;
}

std::vector<Branch> BeamSearch::assign_sequences() {
  std::vector<Branch> branches;
  std::vector<bool> is_taken(width_);
  for (const Beam& beam : running_) {
    const bool is_first = !is_taken[beam.sequence->index];
    is_taken[beam.sequence->index] = true;
    branches.push_back(
        {beam.sequence, is_first ? beam.sequence : nullptr, nodes_[beam.node].scored.chosen.token});
  }
  std::size_t idle = 0;
  for (std::size_t rank = 0; rank < branches.size(); ++rank) {
    if (branches[rank].child != nullptr) continue;
    while (is_taken[idle]) ++idle;
    running_[rank].sequence = branches[rank].child = &request_.sequences[idle++];
  }
  return branches;
}

// Ties keep their order. The beams are few, and nearly sorted.
void BeamSearch::sort_by_score(std::vector<Beam>& beams) {
  for (auto next = beams.begin(); next != beams.end(); ++next) {
    const auto place =
        std::ranges::upper_bound(beams.begin(), next, next->score, std::greater{}, &Beam::score);
    std::rotate(place, next, next + 1);
  }
}

std::vector<Result> BeamSearch::results(FinishReason reason) const {
  std::vector<Beam> beams = ended_;
  beams.insert(beams.end(), running_.begin(), running_.end());
  sort_by_score(beams);
  beams.resize(request_.spec.sampling_config.num_return_sequences.value_or(width_),
               {.score = kNoChance});
  std::vector<Result> results;
  for (Beam& beam : beams) {
    if (beam.reason == FinishReason::kNotFinished) beam.reason = reason;
    const auto rank = static_cast<std::int32_t>(results.size());
    results.emplace_back(result_of(beam)).sequence_index = rank;
  }
  return results;
}

Result BeamSearch::result_of(const Beam& beam) const {
  const Request& spec = request_.spec;
  const OutputConfig& config = spec.output_config;
  std::vector<const Node*> path;
  for (auto i = beam.node; i != kNone; i = nodes_[i].parent) path.push_back(&nodes_[i]);
  std::ranges::reverse(path);

  Result result{.finish_reason = beam.reason,
                .decoding_iter = static_cast<std::int32_t>(path.size()),
                .cum_log_prob = 0,
                .beam_score = static_cast<float>(beam.score)};
  Tokens tokens;
  if (!spec.streaming && !config.exclude_input_from_output) tokens = spec.input_token_ids;
  std::vector<float> log_probs;
  std::vector<ScoredToken> scored;
  std::vector<float> logits;
  for (const Node* node : path) {
    const auto [token, log_prob] = node->scored.chosen;
    *result.cum_log_prob += log_prob;
    if (config.top_log_probs) scored.push_back(node->scored);
    if (request_.rules.is_end(token)) {
      result.end_token = token;
      break;
    }
    tokens.push_back(token);
    log_probs.push_back(log_prob);
    if (node->logits) logits.insert(logits.end(), node->logits->begin(), node->logits->end());
  }
  result.output_token_ids = std::move(tokens);
  result.scored_tokens = std::move(scored);
  if (config.return_log_probs) result.log_probs = std::move(log_probs);
  if (config.return_generation_logits) {
    result.generation_logits = Logits{vocab_size_, std::move(logits)};
  }
  return result;
}

}  // namespace trtstack
