#include <algorithm>
#include <cstring>
#include <cute/swizzle.hpp>
#include <map>
#include <stdexcept>
#include <vector>

#include "cuda/emulator/block.h"
#include "cuda/emulator/hopper.h"

namespace trtstack::emulator {
namespace {

struct BoxCopy {
  void* destination;
  std::vector<std::byte> data;
};

struct SharedBarrier {
  int arrivals = 0;
  int missing_arrivals = 0;
  int missing_bytes = 0;
  int parity = 0;  // of the current phase
  std::vector<BoxCopy> copies;

  [[nodiscard]] bool complete() const { return missing_arrivals == 0 && missing_bytes == 0; }

  void end_phase() {
    for (const BoxCopy& copy : copies) {
      std::memcpy(copy.destination, copy.data.data(), copy.data.size());
    }
    copies.clear();
    missing_arrivals = arrivals;
    parity ^= 1;
  }

  // Copies land only when someone waits for them.
  void announce() {
    if (!complete()) return;
    if (copies.empty()) end_phase();
    wake_sleepers();
  }
};

std::map<const void*, SharedBarrier> barriers;

// A barrier's own bytes are zero from init_barrier on, and poison in a new block.
SharedBarrier& find_barrier(const void* barrier) {
  check_shared_access(barrier, 8, Access::kRead);
  if (*static_cast<const std::uint64_t*>(barrier) != 0) {
    trap("a barrier in shared memory was never set up, or has been overwritten");
  }
  return barriers.at(barrier);
}

std::size_t place_in_box(const cuda::Box& box, std::size_t offset) {
  if (!box.swizzled) return offset;
  return box.bytes == 128 ? cute::Swizzle<3, 4, 3>::apply(offset)
                          : cute::Swizzle<2, 4, 3>::apply(offset);
}

std::vector<std::byte> read_box(const TensorMap& map, int first_byte, int first_row) {
  const auto& [matrix, box] = map;
  std::vector<std::byte> data(std::size_t{1} * box.rows * box.bytes);
  const std::int64_t rows = std::min<std::int64_t>(box.rows, matrix.rows - first_row);
  const std::int64_t bytes = std::min<std::int64_t>(box.bytes, matrix.row_bytes - first_byte);
  for (std::int64_t row = 0; row < rows && bytes > 0; ++row) {
    const std::byte* source = static_cast<const std::byte*>(matrix.data) +
                              (first_row + row) * matrix.stride_bytes + first_byte;
    check_access(source, bytes, Access::kRead);
    for (std::int64_t at = 0; at < bytes; at += 16) {
      std::memcpy(&data[place_in_box(box, row * box.bytes + at)], source + at,
                  std::min<std::int64_t>(16, bytes - at));
    }
  }
  return data;
}

}  // namespace

TensorMap make_tensor_map(const cuda::ByteMatrix& matrix, const cuda::Box& box) {
  const auto within = [](std::int64_t value, std::int64_t most) {
    return value > 0 && value <= most;
  };
  const bool valid_matrix =
      matrix.data != nullptr && reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 &&
      within(matrix.rows, 1LL << 32) && matrix.row_bytes % cuda::kTmaElementBytes == 0 &&
      within(matrix.row_bytes, matrix.stride_bytes) && matrix.stride_bytes % 16 == 0 &&
      within(matrix.stride_bytes, (1LL << 40) - 1);
  const bool valid_box = within(box.rows, 256) && within(box.bytes, 256 * cuda::kTmaElementBytes) &&
                         box.bytes % 16 == 0 &&
                         (!box.swizzled || box.bytes == 64 || box.bytes == 128);
  if (!valid_matrix || !valid_box) throw std::runtime_error("the driver would refuse a tensor map");
  return {matrix, box};
}

void init_barrier(const void* barrier, int arrivals) {
  check_shared_access(barrier, 8, Access::kWrite);
  std::memset(const_cast<void*>(barrier), 0, 8);
  barriers[barrier] = {.arrivals = arrivals, .missing_arrivals = arrivals};
}

void arrive_at_barrier(const void* barrier, int expected_bytes) {
  SharedBarrier& state = find_barrier(barrier);
  if (state.missing_arrivals == 0) trap("a barrier has one arrival too many in a phase");
  --state.missing_arrivals;
  state.missing_bytes += expected_bytes;
  state.announce();
}

void wait_at_barrier(const void* barrier, int parity) {
  for (SharedBarrier& state = find_barrier(barrier); state.parity == parity;) {
    if (state.complete()) {
      state.end_phase();
    } else {
      sleep_until_woken();
    }
  }
}

void start_box_copy(const void* barrier, void* shared, const TensorMap& map, int first_byte,
                    int first_row) {
  // A swizzle follows the address, so a box must start where its pattern does.
  const std::size_t alignment = map.box.swizzled ? 8 * map.box.bytes : 128;
  if (reinterpret_cast<std::uintptr_t>(shared) % alignment != 0 || first_byte % 16 != 0) {
    fail(Error(cudaErrorMisalignedAddress, "misaligned: a box from byte ", first_byte, " to ",
               shared));
  }
  BoxCopy copy{shared, read_box(map, first_byte, first_row)};
  check_access(shared, copy.data.size(), Access::kWrite);
  std::memset(shared, kPoison, copy.data.size());
  SharedBarrier& state = find_barrier(barrier);
  state.missing_bytes -= static_cast<int>(copy.data.size());
  state.copies.push_back(std::move(copy));
  state.announce();
}

}  // namespace trtstack::emulator
