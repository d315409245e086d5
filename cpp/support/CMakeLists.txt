add_library(trtstack_support STATIC
  barrier.cpp bus_error_guard.cpp cache_folder.cpp hasher.cpp mapped_file.cpp system_limits.cpp)
target_link_libraries(trtstack_support PUBLIC trtstack_headers PRIVATE ${CMAKE_DL_LIBS})
trtstack_compile_together(trtstack_support)
