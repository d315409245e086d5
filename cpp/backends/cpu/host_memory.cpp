#include "backends/cpu/host_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <stdexcept>

#include "support/message.h"

namespace trtstack::cpu {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20U;

}  // namespace

// The C library maps large blocks afresh and does not touch them.
DeviceBuffer HostMemory::allocate(std::size_t bytes, std::string_view purpose) {
  const bool is_large = bytes >= 2 * kHugePage;
  void* address = nullptr;
  if (posix_memalign(&address, is_large ? kHugePage : kAlignment, bytes) != 0) {
    throw std::runtime_error(
        message("out of memory: cannot reserve ", mebibytes(bytes), " for ", purpose));
  }
#ifdef MADV_HUGEPAGE
  // Fewer page faults and TLB misses. It is only advice, so a refusal does not matter.
  if (is_large) madvise(address, bytes, MADV_HUGEPAGE);
#endif
  *reserved_ += bytes;
  return {static_cast<std::byte*>(address), [reserved = reserved_, bytes](std::byte* data) {
            std::free(data);
            *reserved -= bytes;
          }};
}

void give_back_pages(std::span<std::byte> bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  void* first = bytes.data();
  std::size_t size = bytes.size();
  if (std::align(page, page, first, size) != nullptr)
    madvise(first, size - size % page, MADV_DONTNEED);
}

}  // namespace trtstack::cpu
