add_library(trtstack_runtime STATIC
  engine.cpp kv_sizing.cpp mapped_file.cpp plan.cpp plan_check.cpp plan_reader.cpp plan_runner.cpp)
target_link_libraries(trtstack_runtime PUBLIC trtstack_headers PRIVATE trtstack_json)
