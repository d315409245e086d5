// Hashes by OpenSSL's libcrypto. It is loaded on demand, so that building needs no headers of it.
// Everything here throws std::runtime_error where there is no such library.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <string>

namespace trtstack {

using Digest = std::array<std::byte, 32>;

std::string to_hex(const Digest& digest);

// SHA-256.
class Hasher {
 public:
  Hasher();

  Hasher& add(std::span<const std::byte> bytes);
  Digest finish();

 private:
  std::unique_ptr<void, void (*)(void*)> context_;
};

using Checksum = std::array<std::byte, 16>;

// AES-128-GMAC, which is several times as fast as SHA-256. The seed's first 16 bytes are the key,
// and the next 12 the nonce. With a seed that is no secret, it finds accidents and not forgeries.
Checksum checksum_of(std::span<const std::byte> bytes, const Digest& seed);

}  // namespace trtstack
