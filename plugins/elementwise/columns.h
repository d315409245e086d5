// Places pieces of 16-bit matrices side by side.
#pragma once

#include <cuda_runtime_api.h>

namespace trtstack::cuda {

// All sizes count elements, and are multiples of 8. A column that no piece covers is zero.
struct ColumnsArguments {
  static constexpr int kMaxPieces = 3;

  struct Piece {
    const void* input = nullptr;
    int stride = 0;
    int first = 0;
    int width = 0;
    int place = 0;  // the output's column where it starts
  };

  int rows = 0;
  int width = 0;
  Piece pieces[kMaxPieces] = {};
  void* output = nullptr;
};

void launch_columns(const ColumnsArguments& arguments, cudaStream_t stream);

}  // namespace trtstack::cuda
