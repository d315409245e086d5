if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  return()
endif()

# What the plugins know without TensorRT or CUDA.
file(GLOB contracts CONFIGURE_DEPENDS ../*/contract.cpp)
add_library(trtstack_contract_objects OBJECT c_api.cpp ${contracts})
target_include_directories(trtstack_contract_objects PUBLIC ..)
target_link_libraries(trtstack_contract_objects PUBLIC trtstack_headers)

# For the builder, where there are no shells.
add_library(trtstack_plugin_contracts MODULE)
target_link_libraries(trtstack_plugin_contracts PRIVATE trtstack_contract_objects)
set_target_properties(trtstack_plugin_contracts PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/backends)
install(TARGETS trtstack_plugin_contracts LIBRARY DESTINATION trtstack OPTIONAL)

# The shells are host code, so one set of objects serves the real library and the emulated one.
if(TRTSTACK_TENSORRT_ENABLED)
  file(GLOB shells CONFIGURE_DEPENDS ../*/shell.cpp)
  add_library(trtstack_shell_objects OBJECT ${shells})
  target_link_libraries(trtstack_shell_objects PUBLIC trtstack_tensorrt_headers)
endif()
