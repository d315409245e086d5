// Judges each memory access of a kernel: bounds, alignment, races between warps, and the wait for
// the previous kernel. Asynchronous copies are here too.
#include <algorithm>
#include <cstring>

#include "cuda/emulator/block.h"

// The linker's names for the ends of this module, which holds the kernels' constant tables.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], _end[];

namespace trtstack::emulator {
namespace {

// For each byte of shared memory, the phase and warp of its last write and of its last read.
constexpr std::uint32_t kWarpBits = 6;
constexpr std::uint32_t kSeveralWarps = (1U << kWarpBits) - 1;
std::array<std::uint32_t, kMaxSharedBytes> last_writes;
std::array<std::uint32_t, kMaxSharedBytes> last_reads;

// Whether `mark` is from the phase of `own`, but not from its warp alone.
bool is_other_warp(std::uint32_t mark, std::uint32_t own) {
  return (mark ^ own) - 1 < kSeveralWarps;
}

void check_race(std::size_t offset, std::size_t bytes, Access access) {
  const std::uint32_t own = running_block.phase << kWarpBits | running_thread->warp;
  std::uint32_t* writes = &last_writes[offset];
  std::uint32_t* reads = &last_reads[offset];
  std::uint32_t races = 0;
  if (access == Access::kRead) {
    for (std::size_t i = 0; i < bytes; ++i) {
      races |= is_other_warp(writes[i], own);
      reads[i] = is_other_warp(reads[i], own) ? own | kSeveralWarps : own;
    }
  } else {
    for (std::size_t i = 0; i < bytes; ++i) {
      races |= is_other_warp(reads[i], own);
      writes[i] = is_other_warp(writes[i], own) ? own | kSeveralWarps : own;
    }
  }
  if (races != 0) {
    fail(Error(cudaErrorLaunchFailure, "race: shared memory at offset ", offset, " is ",
               access == Access::kRead ? "read after another warp wrote"
                                       : "written after another warp read",
               " it, with no barrier between"));
  }
}

void check_shared(const Range& range, Access access) {
  const auto offset = static_cast<std::ptrdiff_t>(range.begin - running_block.shared.begin);
  if (!running_block.shared.contains(range)) {
    fail(Error(cudaErrorIllegalAddress, "out of bounds: ", range.size(), " bytes at offset ",
               offset, " of ", running_block.shared.size(), " bytes of shared memory"));
  }
  check_race(offset, range.size(), access);
}

void check_global(const Range& range, Access access) {
  Allocation* allocation = find_allocation(range);
  if (allocation == nullptr) fail(out_of_bounds(range));
  const std::size_t offset = range.begin - allocation->range.begin;
  std::uint32_t* first = allocation->writers + offset / 4;
  std::uint32_t* last = allocation->writers + (offset + range.size() + 3) / 4;
  if (access != Access::kRead) {
    if (!running_thread->has_waited) {
      trap("global memory is written before wait_for_previous_kernel()");
    }
    std::fill(first, last, running_block.chain);
  } else if (!running_thread->has_waited && std::find(first, last, running_block.chain) != last) {
    trap("an earlier kernel's output is read before wait_for_previous_kernel()");
  }
}

void check_alignment(const Range& range) {
  if (range.begin % range.size() != 0) {
    fail(Error(cudaErrorMisalignedAddress, "misaligned: ", range.size(), " bytes at ",
               range.pointer()));
  }
}

}  // namespace

void check_access(const void* pointer, std::size_t bytes, Access access) {
  const Range range(pointer, bytes);
  if (!is_in_kernel() || running_block.stacks.contains(range)) return;
  if (Range(running_block.shared.pointer(), kMaxSharedBytes).overlaps(range)) {
    check_shared(range, access);
  } else if (access != Access::kRead || !Range(__ehdr_start, _end - __ehdr_start).contains(range)) {
    check_global(range, access);
  }
}

void check_global_access(const void* pointer, std::size_t bytes, Access access) {
  check_alignment(Range(pointer, bytes));
  check_global(Range(pointer, bytes), access);
}

void check_shared_access(const void* pointer, std::size_t bytes, Access access) {
  check_alignment(Range(pointer, bytes));
  check_shared(Range(pointer, bytes), access);
}

// The destination holds neither its old value nor its new one until the wait.
void start_async_copy(void* shared, const void* global, std::size_t bytes, bool valid) {
  AsyncCopy copy{.destination = shared, .bytes = bytes, .group = running_thread->committed_groups};
  if (valid) {
    check_global_access(global, bytes, Access::kRead);
    std::memcpy(copy.data.data(), global, bytes);
  }
  check_shared_access(shared, bytes, Access::kWrite);
  std::memset(shared, kPoison, bytes);
  running_thread->copies.push_back(copy);
}

void commit_async_copies() { ++running_thread->committed_groups; }

void wait_for_async_copies(int pending_groups) {
  std::vector<AsyncCopy>& copies = running_thread->copies;
  const int first_pending = running_thread->committed_groups - pending_groups;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < first_pending; ++copy) {
    check_shared(Range(copy->destination, copy->bytes), Access::kWrite);
    std::memcpy(copy->destination, copy->data.data(), copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace trtstack::emulator
