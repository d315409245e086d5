set(sources
  card.cpp cuda_device.cpp decode_graphs.cpp kernel_binder.cpp linear.cpp memory.cpp
  staging_buffer.cpp step_inputs.cpp step_outputs.cpp)

# libtrtstack_cuda.so, loaded on demand. The emulated one has the same name, in its own folder.
function(add_backend target plugins folder)
  add_library(${target} MODULE ${sources})
  target_link_libraries(${target} PRIVATE ${plugins} trtstack_runtime ${CMAKE_DL_LIBS})
  # Our copy of the CUDA runtime must not be mistaken for another library's, or the reverse.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME trtstack_cuda LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
endfunction()

if(TRTSTACK_CUDA_ENABLED)
  add_backend(trtstack_cuda trtstack_plugins backends)
  install(TARGETS trtstack_cuda LIBRARY DESTINATION trtstack)
endif()
if(TRTSTACK_CUDA_EMULATED)
  add_backend(trtstack_cuda_emulated trtstack_plugins_emulated emulated-backends)
endif()
