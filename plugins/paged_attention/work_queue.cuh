// How resident blocks share out a work list. Work w is head pack w % packs of item w / packs.
#pragma once

#include <cstdint>

#include "paged_attention/kernels.h"

namespace trtstack::cuda::attention {

__device__ __forceinline__ int num_packs(const KernelArguments& args) {
  return args.num_kv_heads * args.packs_per_group;
}

struct HeadPack {
  int index;
  int kv_head;
  int first_head;
  int num_heads;

  __device__ __forceinline__ HeadPack(const KernelArguments& args, int work)
      : index(work % num_packs(args)), kv_head(index / args.packs_per_group) {
    const int first_in_group = index % args.packs_per_group * args.pack_heads;
    first_head = kv_head * args.group_size + first_in_group;
    num_heads = min(args.pack_heads, args.group_size - first_in_group);
  }
};

__device__ __forceinline__ WorkListHeader& work_header(const KernelArguments& args) {
  return *reinterpret_cast<WorkListHeader*>(args.work_list);
}

// A block starts with the work of its own index, and one of its threads draws a ticket for each
// work that it does. That is `total` draws in all, so the counter wraps to zero for the next layer.
__device__ __forceinline__ int draw_ticket(std::uint32_t& tickets, int total) {
  const int blocks = static_cast<int>(gridDim.x);
  return total <= blocks ? total : blocks + static_cast<int>(atomicInc(&tickets, total - 1));
}

// Gives every thread the first one's value. A barrier must pass before `slot` is used again.
__device__ __forceinline__ int broadcast(int value, int& slot) {
  if (threadIdx.x == 0) slot = value;
  __syncthreads();
  return slot;
}

}  // namespace trtstack::cuda::attention
