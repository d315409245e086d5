add_library(trtstack_runtime STATIC
  barrier.cpp engine.cpp kv_sizing.cpp mapped_file.cpp plan.cpp plan_check.cpp plan_reader.cpp
  plan_runner.cpp pool_access.cpp profiler.cpp rank.cpp rank_check.cpp rank_group.cpp
  rank_threads.cpp step_sizing.cpp system_limits.cpp)
target_link_libraries(trtstack_runtime PUBLIC trtstack_headers PRIVATE trtstack_json)
trtstack_compile_together(trtstack_runtime)

# KV blocks are shared only within a release.
file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml version REGEX "^version = ")
string(REPLACE "version = " "TRTSTACK_VERSION=" version "${version}")
target_compile_definitions(trtstack_runtime PRIVATE "${version}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/pyproject.toml)
