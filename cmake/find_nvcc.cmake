# Applies what cuda_toolchain.py decides. Sets TRTSTACK_CUDA_ENABLED, and where that is on,
# CMAKE_CUDA_COMPILER, CMAKE_CUDA_ARCHITECTURES and TRTSTACK_SERVED_SMS.

set(TRTSTACK_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO (where a GPU is)")
set_property(CACHE TRTSTACK_CUDA PROPERTY STRINGS AUTO ON OFF)
set(TRTSTACK_CUDA_ARCHITECTURES "" CACHE STRING
    "GPUs to compile for: native, or a list as in CMAKE_CUDA_ARCHITECTURES")

function(trtstack_refuse_cuda cause)
  message(FATAL_ERROR " The CUDA back end cannot be compiled: ${cause}")  # indented: not wrapped
endfunction()

set(TRTSTACK_CUDA_ENABLED OFF)
if(NOT TRTSTACK_CUDA)
  message(STATUS "CUDA back end: OFF (TRTSTACK_CUDA=${TRTSTACK_CUDA})")
  return()
elseif(NOT Python_Interpreter_FOUND AND TRTSTACK_CUDA STREQUAL AUTO)
  message(STATUS "CUDA back end: OFF (configuring it needs Python 3.11 or newer)")
  return()
elseif(NOT Python_Interpreter_FOUND)
  trtstack_refuse_cuda("configuring it needs Python 3.11 or newer: name one in Python_EXECUTABLE")
endif()

set(script ${CMAKE_CURRENT_LIST_DIR}/cuda_toolchain.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script})
execute_process(
  COMMAND ${Python_EXECUTABLE} -B ${script} "TRTSTACK_CUDA=${TRTSTACK_CUDA}"
          "TRTSTACK_CUDA_ARCHITECTURES=${TRTSTACK_CUDA_ARCHITECTURES}"
          "CMAKE_CUDA_COMPILER=${CMAKE_CUDA_COMPILER}" "CUDAToolkit_ROOT=${CUDAToolkit_ROOT}"
  OUTPUT_VARIABLE toolchain ERROR_VARIABLE cause RESULT_VARIABLE failed
  ERROR_STRIP_TRAILING_WHITESPACE)
if(failed)
  trtstack_refuse_cuda("${cause}")
endif()
string(JSON why_not ERROR_VARIABLE absent GET "${toolchain}" why_not)
if(why_not)
  message(STATUS "CUDA back end: OFF (${why_not})")
  return()
endif()
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  trtstack_refuse_cuda("CMake ${CMAKE_VERSION} lacks nvcc's C++20: run `pip install -U cmake`")
endif()

set(TRTSTACK_CUDA_ENABLED ON)
string(JSON CMAKE_CUDA_COMPILER GET "${toolchain}" nvcc)
string(JSON CMAKE_CUDA_ARCHITECTURES GET "${toolchain}" architectures)
string(JSON TRTSTACK_SERVED_SMS GET "${toolchain}" served_sms)
message(STATUS "CUDA back end: ON (${CMAKE_CUDA_COMPILER}, for ${CMAKE_CUDA_ARCHITECTURES})")

# NVIDIA's wheels have lib/ where nvcc expects lib64/, and no libcudart.so for CMake to find.
cmake_path(SET libraries NORMALIZE ${CMAKE_CUDA_COMPILER}/../../lib)
file(GLOB versioned_runtime ${libraries}/libcudart.so.*)
if(versioned_runtime AND NOT EXISTS ${libraries}/libcudart.so)
  string(APPEND CMAKE_CUDA_FLAGS " -L\"${libraries}\"")
  list(GET versioned_runtime 0 CUDA_CUDART)
endif()
