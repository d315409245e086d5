// The code that decides an engine's bits: its sources, flags and compiler, as they were when this
// was built. cmake/code_hash.cmake defines each.
#pragma once

namespace trtstack {

const char* host_code_hash();  // the runtime and the CPU back end
const char* gpu_code_hash();   // the runtime, a GPU back end and the kernels; only they have it

}  // namespace trtstack
