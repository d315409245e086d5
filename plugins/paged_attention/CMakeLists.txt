trtstack_add_plugin(paged_attention
  SOURCES cache_writes.cu decode.cu paged_attention.cu planner.cu prefill.cu row_planner.cu
  STAND_IN_SOURCES prefill_sm90.cu)
trtstack_add_sources_by_card(trtstack_paged_attention HOPPER prefill_sm90.cu)
