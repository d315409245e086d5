set(emulator ${PROJECT_SOURCE_DIR}/tests/cuda/emulator)
if(TRTSTACK_NCCL_FOLDER)
  trtstack_add_cuda_library(trtstack_communicator SOURCES nccl_communicator.cpp step_deadline.cpp
    VENDOR_SOURCES nccl_library.cpp STAND_IN_SOURCES ${emulator}/nccl_stand_in.cpp)
else()
  trtstack_add_cuda_library(trtstack_communicator SOURCES step_deadline.cpp without_nccl.cpp)
endif()

trtstack_add_cuda_library(trtstack_kernel_loading
  VENDOR_SOURCES kernel_loading.cpp STAND_IN_SOURCES ${emulator}/kernel_loading_stand_in.cpp)
if(TRTSTACK_CUDA_ENABLED)
  # The wrapper is asked for by name, since the kernels that call it may be linked after it.
  target_link_options(trtstack_kernel_loading INTERFACE
    LINKER:--wrap=__cudaRegisterFunction LINKER:--undefined=__wrap___cudaRegisterFunction)
endif()

# What the tensorrt back end uses too.
trtstack_add_cuda_library(trtstack_gpu_device SOURCES card.cpp gpu_device.cpp memory.cpp
  speculation.cpp)

if(TARGET trtstack_cutlass)
  get_target_property(cutlass trtstack_cutlass INTERFACE_INCLUDE_DIRECTORIES)
  file(SHA256 ${cutlass}/cutlass/version.h cutlass_version)
  trtstack_add_code_hash(gpu_code_hash
    FOLDERS cpp/support cpp/runtime cpp/backends/cuda cpp/backends/tensorrt plugins
    SETTINGS ${CMAKE_CUDA_COMPILER_VERSION} $CACHE{CMAKE_CUDA_FLAGS} ${cutlass_version})
endif()

foreach(flavour IN ITEMS "" _emulated)
  if(TARGET trtstack_gpu_device${flavour})
    target_include_directories(trtstack_communicator${flavour} SYSTEM PUBLIC ${TRTSTACK_NCCL_FOLDER})
    target_link_libraries(trtstack_communicator${flavour} PUBLIC trtstack_runtime ${CMAKE_DL_LIBS})
    target_link_libraries(trtstack_gpu_device${flavour}
      PUBLIC trtstack_collective${flavour} trtstack_communicator${flavour}
             trtstack_kernel_loading${flavour}
      PRIVATE trtstack_batch_ops${flavour} trtstack_gpu_code_hash trtstack_sampling${flavour}
              trtstack_paged_attention${flavour} trtstack_speculation${flavour})
  endif()
endforeach()

file(GLOB kernels CONFIGURE_DEPENDS operations/*.cu)
if(kernels)
  trtstack_add_plugin(operation_kernels SOURCES ${kernels})
endif()

# The operations come first, since a specialization must precede its use in the joint file.
file(GLOB operations CONFIGURE_DEPENDS operations/*.cpp)
trtstack_add_gpu_backend(trtstack_cuda
  SOURCES ${operations} ceilings.cpp cuda_device.cpp fp4_product.cpp fused_linear.cpp
          kernel_binder.cpp weights.cpp)

# For card.cpp.
if(TARGET trtstack_gpu_device)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  target_compile_definitions(trtstack_gpu_device PRIVATE
    TRTSTACK_ARCHITECTURES="${architectures}" TRTSTACK_SERVED_SMS=${TRTSTACK_SERVED_SMS})
endif()
if(TARGET trtstack_gpu_device_emulated)
  target_compile_definitions(trtstack_gpu_device_emulated PRIVATE
    TRTSTACK_ARCHITECTURES="the emulator" TRTSTACK_SERVED_SMS={80,9999})
endif()

trtstack_compile_together(
  trtstack_gpu_device trtstack_gpu_device_emulated trtstack_cuda trtstack_cuda_emulated)
