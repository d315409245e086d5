// CRC-32C (Castagnoli), for the frames of blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace trtstack {

// Uses the processor's instruction where there is one.
std::uint32_t crc32c(std::span<const std::byte> bytes);

}  // namespace trtstack
