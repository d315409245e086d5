// TensorRT's own library. It is found when an engine is opened, so that ours loads without it.
#pragma once

#include <NvInferRuntime.h>

#include <memory>

#include "runtime/engine/plan.h"

namespace trtstack::tensorrt {

// A runtime that knows our plugins. Throws std::runtime_error, saying what to install or how to
// rebuild, unless TensorRT and the current card are those that the engine was built for.
// CUDA must be known to work: with no driver, TensorRT returns a runtime that is not one.
std::unique_ptr<nvinfer1::IRuntime> make_runtime_for(const TensorRtEngine& engine);

// Throws std::runtime_error with what TensorRT or a plugin last said on this thread.
// `what` completes "TensorRT failed while ...".
void check(bool succeeded, std::string_view what);

}  // namespace trtstack::tensorrt
