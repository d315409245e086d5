// The api_*.cpp files implement the part of cuda_runtime_api.h that we use.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>

namespace trtstack::emulator {

// Runs the body of an API function under the runtime's lock, and turns an Error into its status.
// With `needs_device`, it fails instead if the current device is missing or has had a fault.
cudaError_t api_call(const std::function<void()>& body, bool needs_device = true);

// Inside api_call: lets other threads make calls for a moment.
void let_others_call();

// For a vendor library's stand-in: queues host code that may touch device memory, as a kernel is
// queued or captured. It should pass each operand to require_device_memory first.
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);

// Throws unless one live allocation holds the whole range, and the current device may use it.
// Only for use inside the two above.
void require_device_memory(const void* pointer, std::size_t bytes);

// A device loads a kernel at its first use, or all of them here. Tests can make it forget.
cudaError_t load_every_kernel();
void unload_kernels();

// Makes the current device usable again after a fault, and keeps its memory. A real card cannot.
void clear_fault();

}  // namespace trtstack::emulator
