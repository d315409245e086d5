trtstack_add_test(kv_cache_test LABEL host SOURCES kv_cache_test.cpp LIBRARIES trtstack_kv_cache)
