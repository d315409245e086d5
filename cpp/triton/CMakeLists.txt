# The Triton backend, which `trtstack triton` puts in each model. Triton supplies its C API.
add_library(triton_trtstack SHARED
  backend.cpp call.cpp deployment.cpp http_backlog.cpp supervisor.cpp
  worker_process.cpp)
target_link_libraries(triton_trtstack PRIVATE trtstack_headers trtstack_json ${CMAKE_DL_LIBS})
# Other models' copies call into the first that was loaded, so that one must stay.
target_link_options(triton_trtstack PRIVATE LINKER:-z,nodelete)
set_target_properties(triton_trtstack PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/backends)
trtstack_compile_together(triton_trtstack)
install(TARGETS triton_trtstack LIBRARY DESTINATION trtstack)
add_dependencies(_executor triton_trtstack)
