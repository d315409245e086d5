trtstack_add_plugin(batch_ops SOURCES batch_ops.cu)
