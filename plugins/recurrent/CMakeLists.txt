trtstack_add_plugin(recurrent SOURCES convolution.cu gate.cu scan.cu)
