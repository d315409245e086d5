// NCCL, loaded when an engine of several ranks first needs it.
#pragma once

#include <nccl.h>

namespace trtstack::cuda {

struct Nccl {
  decltype(&ncclCommInitAll) init_all;
  decltype(&ncclCommDestroy) destroy;
  decltype(&ncclCommAbort) abort;
  decltype(&ncclCommGetAsyncError) async_error;
  decltype(&ncclGetErrorString) error_string;
  decltype(&ncclAllGather) all_gather;
  decltype(&ncclGroupStart) group_start;
  decltype(&ncclGroupEnd) group_end;
  decltype(&ncclSend) send;
  decltype(&ncclRecv) receive;
};

// From the file that TRTSTACK_NCCL_LIBRARY names; else from NVIDIA's wheel beside this package, or
// the system. Throws std::runtime_error, saying what to install. The library is never unloaded.
Nccl load_nccl();

}  // namespace trtstack::cuda
