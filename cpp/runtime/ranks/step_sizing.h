// How many sequences and tokens a step may have. It is arithmetic alone: no device is touched.
#pragma once

#include <cstddef>
#include <span>

#include "runtime/engine/engine.h"
#include "runtime/ranks/device.h"
#include "trtstack/config.h"

namespace trtstack {

// The rows that the arena and the workspaces have.
std::size_t arena_rows(const StepLimits& limits);

// Those of a vision tower, for its largest image.
StepLimits tower_limits(const Tower& tower, const StepLimits& decoder_limits);

// What these limits cost a rank: its arena and logits, and its device's own buffers.
std::size_t step_bytes(const Engine& engine, int rank, const StepRoom& room,
                       const StepLimits& limits);

// A limit that the user gave, to the build or in `config`, is kept. The builder's defaults are
// halved until their buffers leave most of every rank's room to the KV cache. `rooms` has an entry
// for each rank, or none. Throws std::invalid_argument for a limit out of range.
StepLimits choose_step_limits(const Engine& engine, const ExecutorConfig& config,
                              std::span<const StepRoom> rooms);

}  // namespace trtstack
