trtstack_add_plugin(paged_attention
  SOURCES cache_writes.cu decode.cu paged_attention.cu planner.cu prefill.cu)
