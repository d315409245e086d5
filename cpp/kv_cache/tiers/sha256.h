// SHA-256 (FIPS 180-4), for the keys of blocks.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string>

namespace trtstack {

using Digest = std::array<std::byte, 32>;

Digest sha256(std::span<const std::byte> bytes);

std::string to_hex(const Digest& digest);

}  // namespace trtstack
