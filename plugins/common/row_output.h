#pragma once

namespace trtstack::cuda {

// Where a kernel that works row by row puts its dense [rows, width] result. Without scales it has
// the 16-bit type. With them it is rounded to that type and then to E4M3, each row divided by a
// scale that brings its largest magnitude to 448: the input of an FP8 product.
struct RowOutput {
  void* data = nullptr;
  float* fp8_scales = nullptr;  // [rows]
  float static_scale = 0;       // if positive, it is every row's scale, and larger values saturate
};

}  // namespace trtstack::cuda
