# What the tensorrt back end uses too.
trtstack_add_cuda_library(trtstack_gpu_device SOURCES
  card.cpp decode_graphs.cpp gpu_device.cpp memory.cpp staging_buffer.cpp step_inputs.cpp
  step_outputs.cpp)

trtstack_add_gpu_backend(trtstack_cuda SOURCES cuda_device.cpp experts.cpp kernel_binder.cpp linear.cpp)
