#include "kv_cache/tiers/crc32c.h"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace trtstack {
namespace {

constexpr std::array<std::uint32_t, 256> kCrcOfByte = [] {
  constexpr std::uint32_t kReflectedPolynomial = 0x82f63b78;
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
    std::uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1U ^ (crc & 1U) * kReflectedPolynomial;
    table[byte] = crc;
  }
  return table;
}();

std::uint64_t word_at(const std::byte* bytes, std::size_t index) {
  std::uint64_t word = 0;
  std::memcpy(&word, bytes + index * sizeof(word), sizeof(word));
  return word;
}

#if defined(__x86_64__)
bool has_crc_instruction() { return __builtin_cpu_supports("sse4.2"); }

[[gnu::target("sse4.2")]] std::uint32_t add_words(std::uint64_t crc, const std::byte* bytes,
                                                  std::size_t num_words) {
  for (std::size_t i = 0; i < num_words; ++i) crc = _mm_crc32_u64(crc, word_at(bytes, i));
  return static_cast<std::uint32_t>(crc);
}
#else
bool has_crc_instruction() { return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }

std::uint32_t add_words(std::uint32_t crc, const std::byte* bytes, std::size_t num_words) {
  for (std::size_t i = 0; i < num_words; ++i) {
    asm(".arch_extension crc\n crc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word_at(bytes, i)));
  }
  return crc;
}
#endif

}  // namespace

std::uint32_t crc32c(std::span<const std::byte> bytes) {
  std::uint32_t crc = ~0U;
  if (has_crc_instruction()) {
    crc = add_words(crc, bytes.data(), bytes.size() / sizeof(std::uint64_t));
    bytes = bytes.last(bytes.size() % sizeof(std::uint64_t));
  }
  for (const std::byte byte : bytes) {
    crc = crc >> 8U ^ kCrcOfByte[(crc ^ std::to_integer<std::uint32_t>(byte)) & 0xffU];
  }
  return ~crc;
}

}  // namespace trtstack
