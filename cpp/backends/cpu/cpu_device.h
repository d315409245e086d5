// The CPU back end. docs/internals/kernels.md describes its kernels and threads.
#pragma once

#include <memory>
#include <string>

#include "runtime/ranks/device.h"
#include "trtstack/config.h"

namespace trtstack::cpu {

// Both throw std::invalid_argument if TRTSTACK_CPU_KERNELS names no kernels of this processor.

// The threads are divided among the ranks, but each has at least one.
std::unique_ptr<Device> open_device(const ExecutorConfig& config, int rank = 0, int world_size = 1);

// What open_device uses by default on this machine.
struct Description {
  std::string kernels;
  int threads = 0;
};

Description describe();

}  // namespace trtstack::cpu
