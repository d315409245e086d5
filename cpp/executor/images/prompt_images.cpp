#include "executor/images/prompt_images.h"

#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>
#include <utility>

#include "support/message.h"

namespace trtstack {
namespace {

constexpr std::uint32_t kImageBit = 1U << 30U;
constexpr std::uint32_t kSpareBits = 0x3FU << 24U;

}  // namespace

void admit_images(const Request& request, const std::optional<TowerInfo>& tower,
                  const ExecutorLimits& limits) {
  if (request.images.empty()) return;
  if (!tower) throw std::invalid_argument("this engine has no vision tower, and takes no images");
  const std::int32_t size = tower->token_size;
  std::int64_t end = 0;
  for (const Image& image : request.images) {
    const auto expect = [&](bool holds, const auto&... fault) {
      if (holds) return;
      throw std::invalid_argument(
          message("images[", &image - request.images.data(), "] ", fault...));
    };
    for (const std::int32_t side : {image.width, image.height}) {
      expect(side > 0 && side % size == 0 && side / size <= tower->max_side, "has a side of ", side,
             " pixels, but needs a multiple of ", size, ", up to ", tower->max_side * size);
    }
    const std::int64_t tokens = std::int64_t{image.width / size} * (image.height / size);
    expect(tokens <= tower->max_tokens, "has ", tokens, " tokens, but the engine takes ",
           tower->max_tokens);
    expect(std::ssize(image.pixels) == 3 * tokens * size * size, "has ", image.pixels.size(),
           " bytes of pixels, but its size needs ", 3 * tokens * size * size);
    expect(image.first_token >= end &&
               image.first_token + tokens <= std::ssize(request.input_token_ids),
           "must lie within the prompt, and after the image before it");
    expect(!tower->is_two_way || tokens <= limits.max_num_tokens, "has ", tokens,
           " tokens, which this model computes in one step, but max_num_tokens is ",
           limits.max_num_tokens);
    end = image.first_token + tokens;
  }
}

TokenId token_of_key(TokenId key, const std::optional<TowerInfo>& tower) {
  if (!tower) return key;
  const auto bits = static_cast<std::uint32_t>(key);
  return (bits & kImageBit) != 0 ? tower->token : static_cast<TokenId>(bits & ~kSpareBits);
}

PromptImages::PromptImages(const Request& request, TowerInfo tower)
    : tower_(std::move(tower)), keys_(request.input_token_ids) {
  for (Place before; const Image& image : request.images) {
    const std::array sides{image.width / tower_.token_size, image.height / tower_.token_size};
    const std::int32_t rope_first = before.rope_end + image.first_token - before.end;
    before = places_.emplace_back(Place{.first = image.first_token,
                                        .end = image.first_token + sides[0] * sides[1],
                                        .columns = sides[0],
                                        .rope_first = rope_first,
                                        .rope_end = rope_first + std::ranges::max(sides),
                                        .digest = Hasher()
                                                      .add(std::as_bytes(std::span(sides)))
                                                      .add(std::as_bytes(std::span(image.pixels)))
                                                      .finish(),
                                        .image = &image});
    write_keys(before);
  }
}

// A token id has 24 bits. An image's token becomes 30 bits of a hash, above every id. A block may
// end after the first of them, so each of the 16 keys before takes in 6 bits more.
void PromptImages::write_keys(const Place& place) {
  constexpr std::int32_t kMarked = 16;
  std::array<std::uint32_t, 8> words{};
  const std::int32_t first = std::max(0, place.first - kMarked);
  for (std::int32_t at = first; at < place.end; ++at) {
    const std::size_t index = (at - first) % words.size();
    if (index == 0) {
      words = std::bit_cast<decltype(words)>(
          Hasher().add(place.digest).add(std::as_bytes(std::span(&at, 1))).finish());
    }
    const auto key = static_cast<std::uint32_t>(keys_[at]);
    keys_[at] = static_cast<TokenId>(at < place.first ? key ^ (words[index] & kSpareBits)
                                                      : kImageBit | words[index] % kImageBit);
  }
}

std::span<const PromptImages::Place> PromptImages::between(std::int32_t start,
                                                           std::int32_t end) const {
  const auto first = std::ranges::upper_bound(places_, start, {}, &Place::end);
  return {first, std::ranges::lower_bound(first, places_.end(), end, {}, &Place::first)};
}

std::int32_t PromptImages::last_cut(std::int32_t end) const {
  const auto cut = between(end, end);
  return tower_.is_two_way && !cut.empty() ? cut.front().first : end;
}

std::int32_t PromptImages::first_cut(std::int32_t start) const {
  const auto own = between(start, start + 1);
  return tower_.is_two_way && !own.empty() ? own.front().end : start + 1;
}

RopePosition PromptImages::rope_position(std::int32_t position) const {
  const auto begun = between(0, position + 1);
  const Place last = begun.empty() ? Place() : begun.back();
  if (position < last.end) {
    const std::int32_t index = position - last.first;
    return {last.rope_first, last.rope_first + index / last.columns,
            last.rope_first + index % last.columns};
  }
  const std::int32_t own = last.rope_end + position - last.end;
  return {own, own, own};
}

void PromptImages::add_to_batch(std::span<const ImageFeatures> features, Batch& batch) const {
  const SequenceSlice& slice = batch.slices.back();
  const std::int32_t start = slice.start_position;
  const std::int32_t end = start + slice.num_tokens;
  for (const Place& place : between(start, end)) {
    const ImageFeatures& own = features[index_of(place)];
    const std::int32_t first = std::max(start, place.first);
    const std::ptrdiff_t skipped = std::ptrdiff_t{first - place.first} * tower_.width;
    const ImageRun& run = batch.image_runs.emplace_back(ImageRun{slice.first_token + first - start,
                                                                 std::min(end, place.end) - first,
                                                                 {own, own->data() + skipped}});
    std::fill_n(batch.tokens.begin() + run.first_token, run.num_tokens, tower_.token);
  }
  if (!tower_.has_axes) return;
  // The slices since the last one with images need theirs too.
  std::vector<RopePosition>& positions = batch.rope_positions;
  auto other = std::ranges::lower_bound(batch.slices, std::ssize(positions), {},
                                        &SequenceSlice::first_token);
  for (; other != batch.slices.end(); ++other) {
    for (auto at = other->start_position; at < other->start_position + other->num_tokens; ++at) {
      positions.push_back(&*other == &slice ? rope_position(at) : RopePosition{at, at, at});
    }
  }
}

}  // namespace trtstack
