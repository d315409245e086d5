// What a tier holds for one rank's part of a block. In little-endian order:
//   "TSKV" | version: u32 | payload bytes: u64 | key: 32 bytes | payload | checksum: 16 bytes
// The checksum is of all before it, with the key as its seed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "kv_cache/tiers/block_key.h"

namespace trtstack {

inline constexpr std::uint32_t kFrameVersion = 2;

std::size_t frame_bytes(std::size_t payload_bytes);

// A frame is made in place: fill its payload, then seal it.
std::span<std::byte> payload_of(std::span<std::byte> frame);
void seal_frame(std::span<std::byte> frame, const BlockKey& key);

// The payload, if `bytes`, which may be anything, are a whole frame of this version for `key`.
std::optional<std::span<const std::byte>> parse_frame(std::span<const std::byte> bytes,
                                                      const BlockKey& key);

}  // namespace trtstack
