trtstack_add_test(kv_cache_test LABEL host
  SOURCES frame_test.cpp kv_cache_test.cpp stores_test.cpp tiers_test.cpp
  LIBRARIES trtstack_kv_cache)
target_compile_definitions(kv_cache_test PRIVATE
  VERSION_1_FRAME="${CMAKE_CURRENT_SOURCE_DIR}/version-1.frame")
trtstack_compile_together(kv_cache_test)
