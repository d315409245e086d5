# Builds the back end where it can be built.
add_custom_target(trtstack_tensorrt_if_enabled)
if(NOT TRTSTACK_TENSORRT_ENABLED)
  return()
endif()

add_library(trtstack_tensorrt_objects OBJECT context_factory.cpp library.cpp tensorrt_device.cpp)
target_link_libraries(trtstack_tensorrt_objects PUBLIC trtstack_tensorrt_headers)

# One library is both the back end and the plugin library that TensorRT loads.
trtstack_add_gpu_backend(trtstack_tensorrt
  LIBRARIES trtstack_tensorrt_objects trtstack_shell_objects trtstack_contract_objects
  PLUGINS batch_ops embedding experts norm paged_attention sampling weight_only_gemm)

# Where it then looks for TensorRT: in a wheel beside the package, and beside the headers.
if(TARGET trtstack_tensorrt)
  add_dependencies(trtstack_tensorrt_if_enabled trtstack_tensorrt)
  set(places $ORIGIN/../tensorrt_libs $ORIGIN/../tensorrt_rtx_libs)
  if(TensorRT_ROOT)
    list(APPEND places ${TensorRT_ROOT}/lib)
  endif()
  set_target_properties(trtstack_tensorrt PROPERTIES
    INSTALL_RPATH "${places}" BUILD_WITH_INSTALL_RPATH ON)
endif()
