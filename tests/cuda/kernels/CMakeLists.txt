trtstack_add_kernel_test(row_ops_test SOURCES row_ops_test.cpp
  PLUGINS activation batch_ops embedding norm)
trtstack_add_kernel_test(attention_test SOURCES attention_test.cpp attention_rig.cpp
  PLUGINS paged_attention)
trtstack_add_kernel_test(sampling_test SOURCES sampling_test.cpp PLUGINS sampling)
trtstack_add_kernel_test(instructions_test SOURCES instructions_test.cpp PLUGINS probes)
