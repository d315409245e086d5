// The host compiler registers no kernels, so the emulator loads them all at one stroke.
#include "backends/cuda/kernel_loading.h"
#include "common/check.h"
#include "cuda/emulator/api.h"

void trtstack::cuda::load_kernels() { check(emulator::load_every_kernel(), "loading the kernels"); }
