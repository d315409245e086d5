// How a back end that is a shared library, loaded on demand, presents itself.
#pragma once

#include <memory>

#include "runtime/ranks/device.h"

namespace trtstack {

// The library exports a function of this type with C linkage, under kOpenDeviceSymbol. It shares
// C++ types with its loader, so both must come from one build.
using OpenDevice = void(const ExecutorConfig& config, std::unique_ptr<Device>& device);

inline constexpr const char* kOpenDeviceSymbol = "trtstack_open_device";

}  // namespace trtstack
