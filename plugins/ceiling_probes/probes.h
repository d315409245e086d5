// Kernels that do one thing as fast as the card can, and share no code with our products.
//
// Their results are of no use. So that the compiler must still compute them, a thread would write
// its own to `sink` if it had a value that it never has.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace trtstack::cuda {

inline constexpr std::size_t kProbeSinkBytes = 4;

// Reads each byte once. `bytes` is a multiple of 64 KiB, and all of them are equal.
void launch_read_probe(const void* data, std::size_t bytes, void* sink, cudaStream_t stream);

// Keeps every tensor core busy, and returns the number of operations that it has enqueued.
using ProductProbe = double(int rounds, void* sink, cudaStream_t stream);

struct ProductProbes {
  ProductProbe* sixteen_bit = nullptr;
  ProductProbe* fp8 = nullptr;  // only on sm_90
};

// With the instructions that our products use on the current card.
ProductProbes product_probes();
ProductProbes product_probes_sm80();
ProductProbes product_probes_sm90();

}  // namespace trtstack::cuda
