#include "tensorrt/shell.h"

#include "collective/all_reduce.h"

namespace trtstack::tensorrt {

// TensorRT enqueues a plugin on its caller's thread, by which the collective knows the rank.
Launcher all_reduce_launcher(const Fields& fields) {
  const auto width = static_cast<std::size_t>(fields.integer("width"));
  return [type = half_type_of(fields), width](const Call& call) {
    cuda::launch_all_reduce(type, call.inputs[0], call.outputs[0], call.rows(0) * width,
                            call.stream);
  };
}

}  // namespace trtstack::tensorrt
