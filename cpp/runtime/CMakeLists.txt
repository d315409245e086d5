file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(trtstack_runtime STATIC ${sources})
target_link_libraries(trtstack_runtime
  PUBLIC trtstack_support PRIVATE trtstack_json trtstack_host_code_hash)
trtstack_compile_together(trtstack_runtime)

trtstack_add_code_hash(host_code_hash FOLDERS cpp/support cpp/runtime cpp/backends/cpu)
