// Kernels are compiled with -fsanitize=thread,alignment, which puts a call before every load and
// store. These functions take those calls in place of the sanitizers' own libraries.
#include <cstddef>
#include <cstdint>

#include "cuda/emulator/block.h"

using trtstack::emulator::Access;
using trtstack::emulator::check_access;

#define TRTSTACK_ACCESS_HOOKS(bytes)                                            \
  void __tsan_read##bytes(void* at) { check_access(at, bytes, Access::kRead); } \
  void __tsan_write##bytes(void* at) { check_access(at, bytes, Access::kWrite); }

extern "C" {

TRTSTACK_ACCESS_HOOKS(1)
TRTSTACK_ACCESS_HOOKS(2)
TRTSTACK_ACCESS_HOOKS(4)
TRTSTACK_ACCESS_HOOKS(8)
TRTSTACK_ACCESS_HOOKS(16)

void __tsan_read_range(void* at, std::size_t bytes) { check_access(at, bytes, Access::kRead); }
void __tsan_write_range(void* at, std::size_t bytes) { check_access(at, bytes, Access::kWrite); }

void __ubsan_handle_type_mismatch_v1(void* /*type*/, void* at) {
  using namespace trtstack::emulator;
  if (!is_in_kernel()) return;
  fail(Error(cudaErrorMisalignedAddress, "misaligned: ", at, " does not suit its type"));
}

// What the host code beside the kernels calls.
void __tsan_init() {}
void __tsan_vptr_update(void* /*object*/, void* /*table*/) {}
std::uint8_t __tsan_atomic8_load(const volatile void* guard, int /*order*/) {
  return __atomic_load_n(static_cast<const volatile std::uint8_t*>(guard), __ATOMIC_SEQ_CST);
}

}  // extern "C"
