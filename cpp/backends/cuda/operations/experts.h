#pragma once

#include "experts/shape.h"
#include "runtime/engine/operations/experts.h"

namespace trtstack::cuda {

ExpertsShape shape_of(const ExpertsOp& op);

}  // namespace trtstack::cuda
