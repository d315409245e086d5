add_library(trtstack_executor STATIC
  admission.cpp
  batch_builder.cpp
  chunking.cpp
  executor.cpp
  inbox.cpp
  open_engine.cpp
  request_table.cpp
  response_queue.cpp
  responses.cpp
  sampling_state.cpp
  scheduler.cpp
  sequence.cpp
  stats_log.cpp
  step_loop.cpp
  step_results.cpp)
target_link_libraries(trtstack_executor PUBLIC trtstack_kv_cache)
set_source_files_properties(open_engine.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
