trtstack_add_plugin(adapters SOURCES adapters.cu)
