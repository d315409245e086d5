#pragma once

#include <memory>

#include "runtime/ranks/device.h"

namespace trtstack {

// ASan sees neither inside a mapped file nor inside the arena. This device moves the constants to
// the heap, and lets each kernel touch only the constants and rows that its operation names.
std::unique_ptr<Device> fence(std::unique_ptr<Device> device);

}  // namespace trtstack
