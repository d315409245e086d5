add_library(trtstack_cpu STATIC
  attention.cpp
  cpu_device.cpp
  experts.cpp
  host_memory.cpp
  linear.cpp
  packed_matrix.cpp
  projection.cpp
  row_operations.cpp
  sampler.cpp
  system_limits.cpp
  thread_pool.cpp
  tile_attention.cpp
  kernels/kernel_set.cpp
  kernels/portable.cpp)
target_link_libraries(trtstack_cpu PUBLIC trtstack_runtime)

# Only these files may use instructions past the baseline; kernel_set.cpp checks for them first.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_sources kernels/avx2_floats.cpp kernels/avx2_integers.cpp kernels/avx2_vectors.cpp)
  target_sources(trtstack_cpu PRIVATE ${avx2_sources})
  set_source_files_properties(${avx2_sources} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  target_compile_definitions(trtstack_cpu PRIVATE TRTSTACK_HAS_AVX2)
endif()
