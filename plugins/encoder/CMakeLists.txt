trtstack_add_plugin(encoder SOURCES encoder_attention.cu pool.cu)
