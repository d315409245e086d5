// Lets the host compiler read CUTLASS's kernel headers, with -fpermissive. Their device code is
// never instantiated, so these names need no definitions.
#pragma once

#include <cuda_runtime_api.h>
#include <device_launch_parameters.h>

#define CUTLASS_SM90_COLLECTIVE_BUILDER_SUPPORTED

void __syncthreads();
void __syncwarp();
void __threadfence();
int __syncthreads_and(int);
unsigned __byte_perm(unsigned, unsigned, unsigned);
template <typename T>
T __shfl_sync(unsigned, T, int);
template <typename T>
T atomicAdd(T*, T);
template <typename T>
T atomicCAS(T*, T, T);

namespace cutlass::arch {
int LaneId();
int SmId();
}  // namespace cutlass::arch
