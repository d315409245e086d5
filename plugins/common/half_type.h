#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

namespace trtstack::cuda {

// The 16-bit type of an engine's activations.
enum class HalfType : std::uint8_t { kFloat16, kBFloat16 };

// dispatch(type, [&]<typename T>() { ... }) runs the body with T = __half or __nv_bfloat16.
template <typename Body>
decltype(auto) dispatch(HalfType type, Body&& body) {
  if (type == HalfType::kFloat16) return body.template operator()<__half>();
  return body.template operator()<__nv_bfloat16>();
}

}  // namespace trtstack::cuda
