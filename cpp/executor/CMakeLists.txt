add_library(trtstack_executor STATIC
  channels/inbox.cpp
  channels/response_queue.cpp
  channels/stats_log.cpp
  executor.cpp
  guided/grammar.cpp
  guided/grammar_compiler.cpp
  guided/guide.cpp
  guided/llguidance.cpp
  guided/mask_workers.cpp
  guided/vocabulary.cpp
  open_engine.cpp
  requests/admission.cpp
  requests/request_table.cpp
  requests/responses.cpp
  requests/sampling_state.cpp
  requests/sequence.cpp
  requests/token_rules.cpp
  speculation/engine_drafter.cpp
  speculation/lookup_drafter.cpp
  speculation/speculator.cpp
  speculation/step_costs.cpp
  steps/batch_builder.cpp
  steps/chunking.cpp
  steps/scheduler.cpp
  steps/step_loop.cpp
  steps/step_results.cpp)
target_link_libraries(trtstack_executor PUBLIC trtstack_kv_cache PRIVATE trtstack_json ${CMAKE_DL_LIBS})
trtstack_compile_together(trtstack_executor)
set_source_files_properties(guided/vocabulary.cpp open_engine.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
