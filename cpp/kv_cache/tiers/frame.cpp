#include "kv_cache/tiers/frame.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#include "support/hasher.h"

namespace trtstack {
namespace {

struct FrameHeader {
  std::array<char, 4> magic = {'T', 'S', 'K', 'V'};
  std::uint32_t version = kFrameVersion;
  std::uint64_t payload_bytes = 0;
  BlockKey key{};
};
static_assert(std::has_unique_object_representations_v<FrameHeader>);
static_assert(std::endian::native == std::endian::little);

constexpr std::size_t kFrameOverhead = sizeof(FrameHeader) + sizeof(Checksum);

}  // namespace

std::size_t frame_bytes(std::size_t payload_bytes) { return payload_bytes + kFrameOverhead; }

std::span<std::byte> payload_of(std::span<std::byte> frame) {
  return frame.subspan(sizeof(FrameHeader), frame.size() - kFrameOverhead);
}

void seal_frame(std::span<std::byte> frame, const BlockKey& key) {
  const FrameHeader header{.payload_bytes = frame.size() - kFrameOverhead, .key = key};
  std::memcpy(frame.data(), &header, sizeof(header));
  const Checksum checksum = checksum_of(frame.first(frame.size() - sizeof(Checksum)), key);
  std::memcpy(frame.last(sizeof(checksum)).data(), &checksum, sizeof(checksum));
}

std::optional<std::span<const std::byte>> parse_frame(std::span<const std::byte> bytes,
                                                      const BlockKey& key) {
  if (bytes.size() < kFrameOverhead) return std::nullopt;
  const FrameHeader expected{.payload_bytes = bytes.size() - kFrameOverhead, .key = key};
  if (std::memcmp(bytes.data(), &expected, sizeof(expected)) != 0) return std::nullopt;
  const Checksum checksum = checksum_of(bytes.first(bytes.size() - sizeof(Checksum)), key);
  if (!std::ranges::equal(checksum, bytes.last(sizeof(checksum)))) return std::nullopt;
  return bytes.subspan(sizeof(FrameHeader), expected.payload_bytes);
}

}  // namespace trtstack
