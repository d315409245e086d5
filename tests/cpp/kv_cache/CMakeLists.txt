trtstack_add_test(kv_cache_test LABEL host
  SOURCES frame_test.cpp kv_cache_test.cpp stores_test.cpp tiers_test.cpp
  LIBRARIES trtstack_kv_cache)
target_compile_definitions(kv_cache_test PRIVATE FRAMES_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
trtstack_compile_together(kv_cache_test)
