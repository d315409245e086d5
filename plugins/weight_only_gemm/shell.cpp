#include "tensorrt/shell.h"

#include "weight_only_gemm/weight_only_gemm.h"

namespace trtstack::tensorrt {

Launcher weight_only_gemm_launcher(const Fields& fields) {
  cuda::GemmProblem problem{.type = half_type_of(fields),
                            .n = fields.integer("n"),
                            .k = fields.integer("k"),
                            .input_stride = fields.integer("k"),
                            .output_stride = fields.integer("n"),
                            .float32_output = fields.flag("float32_output")};
  cuda::NarrowWeight weight{.group_size = fields.integer("group_size")};
  if (fields.integer("bits") == 8) {
    weight.format = fields.flag("e4m3") ? cuda::WeightFormat::kE4m3 : cuda::WeightFormat::kInt8;
  }
  return [problem, weight, has_zero_points = fields.flag("zero_points")](const Call& call) mutable {
    problem.rows = call.rows(0);
    problem.input = call.inputs[0];
    problem.output = call.outputs[0];
    weight.data = call.inputs[1];
    weight.scales = call.inputs[2];
    if (has_zero_points) weight.zero_points = call.inputs[3];
    cuda::weight_only_gemm(problem, weight, call.stream);
  };
}

}  // namespace trtstack::tensorrt
