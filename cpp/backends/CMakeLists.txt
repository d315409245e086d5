add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(tensorrt)

add_library(trtstack_backends STATIC open_runner.cpp)
target_link_libraries(trtstack_backends
  PUBLIC trtstack_cpu trtstack_runtime PRIVATE ${CMAKE_DL_LIBS})
