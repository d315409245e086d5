trtstack_add_plugin(speculation SOURCES speculation.cu)
