trtstack_add_plugin(images SOURCES images.cu)
