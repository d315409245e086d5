# The tensorrt target's plugin shells and runner need TensorRT's headers, and link none of its
# libraries. TensorRT_ROOT, in CMake or the environment, names the folder that holds include/.

string(CONCAT advice "set TensorRT_ROOT to NVIDIA's unpacked archive from "
  "developer.nvidia.com/tensorrt, or for TensorRT 11 to a clone of the release/11.1 branch of "
  "github.com/NVIDIA/TensorRT")

if(DEFINED ENV{TensorRT_ROOT})  # cached, since a build may run CMake again in another environment
  set(TensorRT_ROOT $ENV{TensorRT_ROOT} CACHE PATH "The folder of TensorRT's include/" FORCE)
endif()
if(TensorRT_ROOT)
  find_path(tensorrt_headers NvInferRuntime.h
            PATHS ${TensorRT_ROOT}/include NO_DEFAULT_PATH NO_CACHE)
  if(NOT tensorrt_headers)
    message(FATAL_ERROR
            "TensorRT_ROOT is ${TensorRT_ROOT}, which has no include/NvInferRuntime.h: ${advice}")
  endif()
else()
  find_path(tensorrt_headers NvInferRuntime.h NO_CACHE)
endif()

set(TRTSTACK_TENSORRT_ENABLED OFF)
if(NOT TARGET trtstack_cuda_headers)
  message(STATUS "TensorRT back end: OFF (it needs the CUDA back end)")
elseif(NOT tensorrt_headers)
  message(STATUS "TensorRT back end: OFF (no headers were found: ${advice})")
else()
  message(STATUS "TensorRT back end: ON (${tensorrt_headers})")
  set(TRTSTACK_TENSORRT_ENABLED ON)
  add_library(trtstack_tensorrt_headers INTERFACE)
  target_include_directories(trtstack_tensorrt_headers SYSTEM INTERFACE ${tensorrt_headers})
  target_link_libraries(trtstack_tensorrt_headers INTERFACE trtstack_cuda_headers)
endif()
