// Prints the number of kernels that load_kernels() knows of in this program. It needs no GPU.
#include <iostream>
#include <set>

#include "backends/cuda/kernel_loading.h"

int main() {
  const auto kernels = trtstack::cuda::linked_kernels();
  std::cout << std::set<const void*>(kernels.begin(), kernels.end()).size() << '\n';
}
