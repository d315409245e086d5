// Chooses the kernels of a linear layer for the card.
#pragma once

#include <optional>

#include "activation/activation.h"
#include "backends/cuda/step.h"
#include "common/half_type.h"
#include "common/row_output.h"
#include "runtime/ranks/device.h"
#include "weight_only_gemm/weight_only_gemm.h"

namespace trtstack::cuda {

DataType data_type_of(HalfType type);
ActivationFunction function_of(Activation activation);
// Unset for a 16-bit weight.
std::optional<WeightFormat> narrow_format_of(const Weight& weight);

// Throws std::runtime_error unless the kernels can read this weight as its plan describes it.
void check_weight(const Weight& weight, HalfType type);

// Whether the layer multiplies in FP8 on this card. Older cards widen the same weight instead.
bool takes_fp8_input(const LinearOp& op, int sm);
// Whether the layer reorders or scales its input's columns, which takes a kernel of its own.
bool transforms_input(const LinearOp& op);
// Whether the product goes through a buffer of its own before it becomes the output.
bool has_activation(const LinearOp& op);

struct LinearBuffers {
  RowOutput fp8_input;           // null unless takes_fp8_input()
  bool input_is_in_fp8 = false;  // the operation before has filled fp8_input already
  void* transformed = nullptr;   // [rows, weight.columns], for transforms_input() in 16 bits
  void* product = nullptr;       // [rows, weight.rows], for has_activation()
  RowOutput output;              // in FP8 only for has_activation()
};

Kernel bind_linear(const LinearOp& op, HalfType type, const LinearBuffers& buffers,
                   const MemoryMap& memory, const Step& step);

}  // namespace trtstack::cuda
