trtstack_add_plugin(activation SOURCES activation.cu)
