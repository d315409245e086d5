trtstack_add_cuda_library(trtstack_probes SOURCES probes.cu)
trtstack_add_kernel_test(emulator_test EMULATED_ONLY
                         SOURCES planted_faults_test.cpp runtime_test.cpp PLUGINS probes)
