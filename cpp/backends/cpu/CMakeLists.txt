# The operations come first, since a specialization must precede its use in the joint file.
file(GLOB operations CONFIGURE_DEPENDS operations/*.cpp)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(trtstack_cpu STATIC ${operations} ${sources})
target_link_libraries(trtstack_cpu PUBLIC trtstack_runtime)
trtstack_compile_together(trtstack_cpu)

add_subdirectory(kernels)
