add_library(trtstack_runtime STATIC
  barrier.cpp bus_error_guard.cpp cache_folder.cpp engine.cpp engine_notices.cpp file_hashes.cpp
  hasher.cpp kv_sizing.cpp mapped_file.cpp plan.cpp plan_check.cpp plan_reader.cpp
  plan_runner.cpp pool_access.cpp profiler.cpp rank.cpp rank_check.cpp rank_group.cpp
  rank_threads.cpp step_sizing.cpp system_limits.cpp text_hashes.cpp)
target_link_libraries(trtstack_runtime
  PUBLIC trtstack_headers PRIVATE trtstack_json trtstack_host_code_hash ${CMAKE_DL_LIBS})
trtstack_compile_together(trtstack_runtime)

trtstack_add_code_hash(host_code_hash FOLDERS cpp/runtime cpp/backends/cpu)
