#include "tensorrt/shell.h"

#include "embedding/embedding.h"

namespace trtstack::tensorrt {

Launcher embedding_launcher(const Fields& fields) {
  return [type = half_type_of(fields), width = fields.integer("width")](const Call& call) {
    cuda::launch_embedding({.type = type,
                            .rows = call.rows(0),
                            .width = width,
                            .tokens = call.input<std::int32_t>(0),
                            .table = call.inputs[1],
                            .table_scales = call.input<float>(2),
                            .output = call.outputs[0]},
                           call.stream);
  };
}

}  // namespace trtstack::tensorrt
