add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(tensorrt)

# The operations come first, since a specialization must precede its use in the joint file.
file(GLOB operations CONFIGURE_DEPENDS self_test/operations/*.cpp)
file(GLOB sources CONFIGURE_DEPENDS *.cpp self_test/*.cpp tracing/*.cpp tuning/*.cpp)
add_library(trtstack_backends STATIC ${operations} ${sources})
trtstack_compile_together(trtstack_backends)
target_link_libraries(trtstack_backends
  PUBLIC trtstack_cpu trtstack_runtime PRIVATE ${CMAKE_DL_LIBS})
