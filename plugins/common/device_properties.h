#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "common/check.h"

namespace trtstack::cuda {

struct DeviceProperties {
  int sm = 0;  // 90 for compute capability 9.0
  int multiprocessors = 0;
  std::size_t max_shared_bytes = 0;  // for one block
};

// Cheap enough to call at each launch, and allowed during graph capture.
inline DeviceProperties current_device_properties() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current device");
  const auto attribute = [device](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device), "reading the device's properties");
    return value;
  };
  return {
      .sm = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
            attribute(cudaDevAttrComputeCapabilityMinor),
      .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
      .max_shared_bytes =
          static_cast<std::size_t>(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)),
  };
}

}  // namespace trtstack::cuda
