// Allocations, copies and fills. Each is as asynchronous as CUDA allows it to be.
#include <cstring>
#include <memory>
#include <vector>

#include "cuda/emulator/api.h"
#include "cuda/emulator/memory.h"
#include "cuda/emulator/settings.h"
#include "cuda/emulator/stream.h"

namespace trtstack::emulator {
namespace {

bool is_pageable(const void* pointer) {
  return !is_in_space(Space::kDevice, pointer) && !is_in_space(Space::kPinned, pointer);
}

void require_direction(const void* to, const void* from, cudaMemcpyKind kind) {
  const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  if (kind != cudaMemcpyDefault && (to_device != is_in_space(Space::kDevice, to) ||
                                    from_device != is_in_space(Space::kDevice, from))) {
    throw Error(cudaErrorInvalidValue, "a copy's pointers do not match its direction");
  }
}

void require_bounds(const void* to, const void* from, std::size_t bytes) {
  if (!is_pageable(to)) require_device_memory(to, bytes);
  if (!is_pageable(from)) require_device_memory(from, bytes);
}

void copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (bytes == 0) return;
  require_direction(to, from, kind);
  require_bounds(to, from, bytes);
  if (Range(to, bytes).overlaps(Range(from, bytes))) {
    throw Error(cudaErrorInvalidValue, "a copy's source and destination overlap");
  }
  if (find_stream(stream)->capture && (is_pageable(to) || is_pageable(from))) {
    forbid_during_capture("a copy of pageable memory");
  }
  // A pageable source is staged before the call returns, but need not have reached the device.
  std::shared_ptr<std::vector<char>> staged;
  if (is_pageable(from)) {
    const auto* source = static_cast<const char*>(from);
    staged = std::make_shared<std::vector<char>>(source, source + bytes);
    from = staged->data();
  }
  submit(stream, [to, from, bytes, staged] {
    require_bounds(to, from, bytes);  // a graph can outlive its memory
    std::memcpy(to, from, bytes);
  });
  if (is_pageable(to)) run_to(end_of(stream));
}

cudaError_t allocate_call(Space space, void** pointer, std::size_t bytes) {
  return api_call([&] {
    forbid_during_capture("an allocation");
    *pointer = allocate(space, bytes);
  });
}

cudaError_t release_call(Space space, void* pointer) {
  return api_call([&] {
    forbid_during_capture("freeing memory");
    if (pointer != nullptr) run_all_streams(/*of_every_device=*/space == Space::kPinned);
    release(space, pointer);
  });
}

}  // namespace

void require_device_memory(const void* pointer, std::size_t bytes) {
  const Range range(pointer, bytes);
  if (find_allocation(range) == nullptr) throw out_of_bounds(range);
}

}  // namespace trtstack::emulator

using namespace trtstack::emulator;

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return api_call([&] {
    // Cached files fill most of a system's unused memory, and the driver does not count those.
    *free = free_device_bytes() / (settings().integrated != 0 ? 16 : 1);
    *total = settings().memory_bytes;
  });
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate_call(Space::kDevice, pointer, bytes);
}

cudaError_t cudaFree(void* pointer) { return release_call(Space::kDevice, pointer); }

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return allocate_call(Space::kPinned, pointer, bytes);
}

// With unified addressing, all pinned memory is mapped and portable whatever the flags.
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  return cudaMallocHost(pointer, bytes);
}

cudaError_t cudaFreeHost(void* pointer) { return release_call(Space::kPinned, pointer); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return api_call([&] { copy(to, from, bytes, kind, stream); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return api_call([&] {
    forbid_during_capture("a synchronous copy");
    copy(to, from, bytes, kind, nullptr);
    if (is_in_space(Space::kPinned, to) || is_in_space(Space::kPinned, from)) {
      run_to(end_of(nullptr));
    }
  });
}

cudaError_t cudaMemsetAsync(void* pointer, int byte, size_t bytes, cudaStream_t stream) {
  return api_call([&] {
    if (bytes == 0) return;
    require_device_memory(pointer, bytes);
    submit(stream, [=] {
      require_device_memory(pointer, bytes);
      fill(pointer, byte, bytes);
    });
  });
}

cudaError_t cudaMemset(void* pointer, int byte, size_t bytes) {
  return cudaMemsetAsync(pointer, byte, bytes, nullptr);
}
