trtstack_add_plugin(sampling SOURCES sampling.cu)
