#include "kv_cache/tiers/sha256.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string_view>

namespace trtstack {
namespace {

using HashState = std::array<std::uint32_t, 8>;

constexpr std::size_t kChunkBytes = 64;

// The fractional parts of the square roots, and of the cube roots, of the first primes.
constexpr HashState kInitialState = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                     0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
constexpr std::array<std::uint32_t, 64> kRoundConstants = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

void compress(HashState& state, const std::byte* chunk) {
  using std::rotr;
  std::array<std::uint32_t, 64> w{};
  for (std::size_t i = 0; i < kChunkBytes; ++i) {
    w[i / 4] = w[i / 4] << 8U | std::to_integer<std::uint32_t>(chunk[i]);
  }
  for (std::size_t t = 16; t < w.size(); ++t) {
    w[t] = w[t - 16] + (rotr(w[t - 15], 7) ^ rotr(w[t - 15], 18) ^ w[t - 15] >> 3U) + w[t - 7] +
           (rotr(w[t - 2], 17) ^ rotr(w[t - 2], 19) ^ w[t - 2] >> 10U);
  }
  HashState next = state;
  for (std::size_t t = 0; t < w.size(); ++t) {
    const auto [a, b, c, d, e, f, g, h] = next;
    const std::uint32_t t1 = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                             kRoundConstants[t] + w[t];
    const std::uint32_t t2 =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    next = {t1 + t2, a, b, c, d + t1, e, f, g};
  }
  for (std::size_t i = 0; i < state.size(); ++i) state[i] += next[i];
}

}  // namespace

Digest sha256(std::span<const std::byte> bytes) {
  const std::uint64_t num_bits = bytes.size() * 8;
  HashState state = kInitialState;
  for (; bytes.size() >= kChunkBytes; bytes = bytes.subspan(kChunkBytes)) {
    compress(state, bytes.data());
  }

  // The rest, a one bit, zeros, and the length.
  std::array<std::byte, 2 * kChunkBytes> tail{};
  *std::ranges::copy(bytes, tail.begin()).out = std::byte{0x80};
  const std::size_t end = bytes.size() + sizeof(num_bits) < kChunkBytes ? kChunkBytes : tail.size();
  for (std::size_t i = 0; i < sizeof(num_bits); ++i) {
    tail[end - 1 - i] = static_cast<std::byte>(num_bits >> (8 * i));
  }
  for (std::size_t at = 0; at < end; at += kChunkBytes) compress(state, &tail[at]);

  Digest digest;
  for (std::size_t i = 0; i < digest.size(); ++i) {
    digest[i] = static_cast<std::byte>(state[i / 4] >> (24 - 8 * (i % 4)));
  }
  return digest;
}

std::string to_hex(const Digest& digest) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const std::byte byte : digest) {
    text += kDigits[std::to_integer<std::size_t>(byte) / 16];
    text += kDigits[std::to_integer<std::size_t>(byte) % 16];
  }
  return text;
}

}  // namespace trtstack
