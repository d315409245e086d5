// Lays an image out as the rows that a vision tower reads. See Tower.
#pragma once

#include <span>

#include "runtime/batch.h"
#include "runtime/engine/plan.h"

namespace trtstack {

// `table` is the tower's. The image has a size that it takes.
Batch batch_of_patches(const Plan& plan, std::span<const float> table, const Image& image);

}  // namespace trtstack
