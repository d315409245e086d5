file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(trtstack_kv_cache STATIC ${sources})
target_link_libraries(trtstack_kv_cache PUBLIC trtstack_headers PRIVATE trtstack_support)
trtstack_compile_together(trtstack_kv_cache)
