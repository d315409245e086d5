trtstack_add_plugin(elementwise SOURCES columns.cu elementwise.cu)
