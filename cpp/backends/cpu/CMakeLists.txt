add_library(trtstack_cpu STATIC
  attention.cpp
  ceilings.cpp
  cpu_device.cpp
  experts.cpp
  host_memory.cpp
  linear.cpp
  packed_matrix.cpp
  projection.cpp
  row_operations.cpp
  sampler.cpp
  shared_memory_collective.cpp
  step_sampler.cpp
  thread_pool.cpp
  tile_attention.cpp)
target_link_libraries(trtstack_cpu PUBLIC trtstack_runtime)
trtstack_compile_together(trtstack_cpu)

add_subdirectory(kernels)
