trtstack_add_plugin(norm SOURCES norm.cu qk_norm.cu)
