add_library(trtstack_kv_cache STATIC
  block_pool.cpp
  kv_cache.cpp
  prefix_cache.cpp
  radix_tree.cpp
  reservations.cpp
  restore.cpp
  tiers/block_key.cpp
  tiers/fetch_jobs.cpp
  tiers/fetch_plan.cpp
  tiers/frame.cpp
  tiers/kv_tiers.cpp
  tiers/open_tiers.cpp
  tiers/outgoing_block.cpp
  tiers/prefix_fetch.cpp
  tiers/stores/block_store.cpp
  tiers/stores/disk_ledger.cpp
  tiers/stores/disk_store.cpp
  tiers/stores/host_store.cpp
  tiers/stores/private_folder.cpp
  tiers/tier.cpp
  tiers/tier_writer.cpp)
target_link_libraries(trtstack_kv_cache PUBLIC trtstack_headers PRIVATE trtstack_support)
trtstack_compile_together(trtstack_kv_cache)
