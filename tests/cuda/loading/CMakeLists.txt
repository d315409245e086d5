# The real runtime's lazy loading. The emulator's is tested in ../ranks.
if(NOT TRTSTACK_CUDA_ENABLED)
  return()
endif()

add_library(kernel_for_ampere OBJECT EXCLUDE_FROM_ALL kernel_for_ampere.cu)
set_target_properties(kernel_for_ampere PROPERTIES CUDA_ARCHITECTURES 80-real)
add_library(kernels_to_load OBJECT spinner.cu product_kernels.cpp)
target_include_directories(kernels_to_load PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(kernels_to_load PUBLIC trtstack_kernel_loading trtstack_plugins)

add_executable(kernel_loading_test_gpu kernel_loading_test.cpp)
target_link_libraries(kernel_loading_test_gpu
                      PRIVATE kernels_to_load kernel_for_ampere trtstack_real_card)
trtstack_add_gpu_test(kernel_loading_test_gpu kernel_loading_test_gpu)

# For test_machine_code.py.
add_executable(count_kernels count_kernels.cpp)
target_link_libraries(count_kernels PRIVATE kernels_to_load)
add_dependencies(cuda_tests count_kernels)
