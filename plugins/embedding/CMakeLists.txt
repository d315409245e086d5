trtstack_add_plugin(embedding SOURCES embedding.cu)
