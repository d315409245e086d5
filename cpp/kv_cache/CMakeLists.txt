add_library(trtstack_kv_cache STATIC block_pool.cpp kv_cache.cpp prefix_cache.cpp radix_tree.cpp
  tiers/kv_tiers.cpp)
target_link_libraries(trtstack_kv_cache PUBLIC trtstack_headers)
