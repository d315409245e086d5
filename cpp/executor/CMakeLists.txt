add_library(trtstack_executor STATIC
  admission.cpp
  batch_builder.cpp
  chunking.cpp
  executor.cpp
  guided/grammar.cpp
  guided/grammar_compiler.cpp
  guided/guide.cpp
  guided/llguidance.cpp
  guided/mask_workers.cpp
  guided/vocabulary.cpp
  inbox.cpp
  open_engine.cpp
  request_table.cpp
  response_queue.cpp
  responses.cpp
  sampling_state.cpp
  scheduler.cpp
  sequence.cpp
  speculation/engine_drafter.cpp
  speculation/lookup_drafter.cpp
  speculation/speculator.cpp
  speculation/step_costs.cpp
  stats_log.cpp
  step_loop.cpp
  step_results.cpp
  token_rules.cpp)
target_link_libraries(trtstack_executor PUBLIC trtstack_kv_cache PRIVATE trtstack_json ${CMAKE_DL_LIBS})
trtstack_compile_together(trtstack_executor)
set_source_files_properties(guided/vocabulary.cpp open_engine.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
