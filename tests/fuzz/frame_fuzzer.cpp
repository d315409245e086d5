// parse_frame accepts what seal_frame makes, and nothing else.
#include <algorithm>
#include <cstdlib>
#include <vector>

#include "kv_cache/tiers/frame.h"

namespace trtstack {
namespace {

constexpr std::size_t kKeyOffset = 16;

void require(bool holds) {
  if (!holds) std::abort();
}

std::vector<std::byte> sealed(std::span<const std::byte> payload, const BlockKey& key) {
  std::vector<std::byte> frame(frame_bytes(payload.size()));
  std::ranges::copy(payload, payload_of(frame).begin());
  seal_frame(frame, key);
  return frame;
}

// The key is the one that the bytes claim, or no input would get past the header.
void check_as_frame(std::span<const std::byte> bytes) {
  BlockKey key{};
  if (bytes.size() >= kKeyOffset + sizeof key) {
    std::ranges::copy(bytes.subspan(kKeyOffset, sizeof key),
                      std::as_writable_bytes(std::span(key)).begin());
  }
  const auto payload = parse_frame(bytes, key);
  require(!payload || std::ranges::equal(sealed(*payload, key), bytes));
}

void check_as_payload(std::span<const std::byte> bytes) {
  const BlockKey key{};
  std::vector<std::byte> frame = sealed(bytes, key);
  const auto payload = parse_frame(frame, key);
  require(payload && std::ranges::equal(*payload, bytes));
  if (bytes.size() < 3) return;
  const std::size_t place =
      (std::to_integer<std::size_t>(bytes[0]) << 8U | std::to_integer<std::size_t>(bytes[1])) %
      frame.size();
  require(!parse_frame(std::span(frame).first(place), key));
  frame[place] ^= bytes[2];
  require(parse_frame(frame, key).has_value() == (bytes[2] == std::byte{0}));
}

}  // namespace
}  // namespace trtstack

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto bytes = std::as_bytes(std::span(data, size));
  trtstack::check_as_frame(bytes);
  trtstack::check_as_payload(bytes);
  return 0;
}
