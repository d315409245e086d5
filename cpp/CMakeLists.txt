# The public API, and the root of internal includes such as "runtime/engine/plan.h".
add_library(trtstack_headers INTERFACE)
target_include_directories(trtstack_headers INTERFACE include .)
target_compile_features(trtstack_headers INTERFACE cxx_std_20)
target_link_libraries(trtstack_headers INTERFACE Threads::Threads)

add_subdirectory(support)
add_subdirectory(runtime)
add_subdirectory(kv_cache)
add_subdirectory(executor)
add_subdirectory(backends)

# What a C++ program links.
add_library(trtstack INTERFACE)
add_library(trtstack::trtstack ALIAS trtstack)
target_link_libraries(trtstack INTERFACE trtstack_executor trtstack_backends)

if(TRTSTACK_PYTHON)
  add_subdirectory(bindings)
  add_subdirectory(triton)
endif()
