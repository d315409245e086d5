#include "executor/images/image_encoder.h"

#include <memory>
#include <tuple>

namespace trtstack {

ImageEncoder::Key ImageEncoder::Need::key() const {
  const RequestState& request = *sequence->request;
  return {request.scope.value_or("request:" + std::to_string(request.id)), place->digest};
}

bool ImageEncoder::take_turn(std::span<Sequence* const> contexts) {
  has_found_ = false;
  double turn = 1;
  while (turn > 0) {
    const std::optional<Need> need = choose(contexts);
    if (!need) return has_found_ || turn < 1;
    const Key key = need->key();
    // Left unset meanwhile, since an image that has failed cannot go on.
    if (std::exchange(unfinished_, {}) != key) runner_.begin_image(*need->place->image);
    std::optional<std::vector<float>> done = runner_.encode_image(turn);
    if (!done) {
      unfinished_ = key;
      break;
    }
    const auto features = std::make_shared<const std::vector<float>>(std::move(*done));
    Sequence& sequence = *need->sequence;
    sequence.image_features[sequence.request->images->index_of(*need->place)] = features;
    sequence.image_ticket = ++last_ticket_;
    if (sequence.request->scope) keep(key, features);
  }
  return true;
}

// The unfinished image, if anyone still wants it. Otherwise by priority, and then the longest
// unserved.
std::optional<ImageEncoder::Need> ImageEncoder::choose(std::span<Sequence* const> contexts) {
  const auto order = [this](const Need& need) {
    return std::tuple(unfinished_ != need.key(), -need.sequence->request->spec.priority,
                      need.sequence->image_ticket);
  };
  std::optional<Need> best;
  for (Sequence* sequence : contexts) {
    if (sequence->phase != Phase::kContext || sequence->request->images == nullptr) continue;
    if (sequence->image_ticket == 0) sequence->image_ticket = ++last_ticket_;
    const std::optional<Need> need = need_of(*sequence);
    if (need && (!best || order(*need) < order(*best))) best = need;
  }
  return best;
}

// The first image of its next step that neither it nor the cache has.
std::optional<ImageEncoder::Need> ImageEncoder::need_of(Sequence& sequence) {
  const PromptImages& images = *sequence.request->images;
  const std::int32_t start = sequence.kv.length();
  for (const PromptImages::Place& place : images.between(start, start + max_num_tokens_)) {
    ImageFeatures& features = sequence.image_features[images.index_of(place)];
    if (features != nullptr) continue;
    const Need need{&sequence, &place};
    const auto found = index_.find(need.key());
    if (found == index_.end()) return need;
    cached_.splice(cached_.begin(), cached_, found->second);
    features = found->second->second;
    has_found_ = true;
  }
  return std::nullopt;
}

void ImageEncoder::keep(const Key& key, const ImageFeatures& features) {
  index_[key] = cached_.emplace(cached_.begin(), key, features);
  cached_bytes_ += std::span(*features).size_bytes();
  while (cached_bytes_ > kMaxCachedBytes && cached_.size() > 1) {
    cached_bytes_ -= std::span(*cached_.back().second).size_bytes();
    index_.erase(cached_.back().first);
    cached_.pop_back();
  }
}

}  // namespace trtstack
