// CUDA has no call that lists a program's kernels. But nvcc's code registers each one at start-up,
// CUTLASS's too, and the linker's --wrap sends those calls through here.
#include "backends/cuda/kernel_loading.h"

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <vector>

#include "common/check.h"

namespace trtstack::cuda {
namespace {

// Made at its first use, which is during static initialization.
std::vector<const void*>& registry() {
  static std::vector<const void*> kernels;
  return kernels;
}

}  // namespace

// As the toolkit's crt/host_runtime.h declares __cudaRegisterFunction.
using RegisterKernel = void(void** module, const char* handle, char* device_function,
                            const char* name, int thread_limit, uint3* thread, uint3* block,
                            dim3* block_shape, dim3* grid_shape, int* warp_size);
RegisterKernel register_with_cuda asm("__real___cudaRegisterFunction");
RegisterKernel register_kernel asm("__wrap___cudaRegisterFunction");

void register_kernel(void** module, const char* handle, char* device_function, const char* name,
                     int thread_limit, uint3* thread, uint3* block, dim3* block_shape,
                     dim3* grid_shape, int* warp_size) {
  registry().push_back(handle);
  register_with_cuda(module, handle, device_function, name, thread_limit, thread, block,
                     block_shape, grid_shape, warp_size);
}

std::span<const void* const> linked_kernels() { return registry(); }

void load_kernels() {
  bool has_loaded = false;
  for (const void* kernel : linked_kernels()) {
    cudaFuncAttributes attributes{};
    const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);  // which loads it
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
      cudaGetLastError();  // it is for other cards
      continue;
    }
    check(status, "loading the kernels");
    has_loaded = true;
  }
  if (!has_loaded) {
    throw std::runtime_error(
        "this build has no kernels for the GPU: reinstall trtstack with the GPU's architecture in "
        "TRTSTACK_CUDA_ARCHITECTURES");
  }
}

}  // namespace trtstack::cuda
