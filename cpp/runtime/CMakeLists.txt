add_library(trtstack_runtime STATIC
  profiler.cpp
  engine/engine.cpp engine/file_hashes.cpp engine/notices.cpp engine/plan.cpp engine/plan_check.cpp
  engine/plan_reader.cpp engine/rank_check.cpp engine/text_hashes.cpp
  ranks/kv_sizing.cpp ranks/plan_runner.cpp ranks/pool_access.cpp ranks/rank.cpp
  ranks/rank_group.cpp ranks/rank_threads.cpp ranks/step_sizing.cpp)
target_link_libraries(trtstack_runtime
  PUBLIC trtstack_support PRIVATE trtstack_json trtstack_host_code_hash)
trtstack_compile_together(trtstack_runtime)

trtstack_add_code_hash(host_code_hash FOLDERS cpp/support cpp/runtime cpp/backends/cpu)
