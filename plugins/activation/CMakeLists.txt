trtstack_add_plugin(activation SOURCES activation.cu column_transform.cu soft_cap.cu)
