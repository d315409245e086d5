#include "backends/cuda/card.h"

#include <stdexcept>
#include <string>

#include "common/device_properties.h"
#include "runtime/message.h"

namespace trtstack::cuda {
namespace {

constexpr int kOldestSm = 80;

std::string version_name(int version) { return message(version / 1000, ".", version % 1000 / 10); }

}  // namespace

int find_card(std::string_view target) {
  const auto refuse = [&](const auto&... cause) {
    throw std::runtime_error(message("this engine is for the ", target, " target, but ", cause...,
                                     ", or build the engine with `--target cpu`."));
  };
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "reading the driver's version");
  if (driver == 0) refuse("no NVIDIA driver was found. Install one");
  if (driver / 1000 < CUDART_VERSION / 1000) {
    refuse("the NVIDIA driver supports CUDA ", version_name(driver), " and trtstack was compiled ",
           "for ", version_name(CUDART_VERSION), ". Update the driver");
  }
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    refuse("no GPU can be used (", cudaGetErrorString(status),
           "). Check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  if (const int sm = current_device_properties().sm; sm < kOldestSm) {
    refuse("the GPU is sm_", sm, " and the kernels need sm_", kOldestSm,
           " or newer. Choose another with CUDA_VISIBLE_DEVICES");
  }
  int card = 0;
  check(cudaGetDevice(&card), "finding the current device");
  return card;
}

std::vector<int> choose_cards(int first, int num_ranks) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "counting the GPUs");
  if (count < num_ranks) {
    throw std::runtime_error(message("this engine needs ", num_ranks,
                                     " GPUs, one for each rank, and ", count,
                                     count == 1 ? " is" : " are",
                                     " visible. Check CUDA_VISIBLE_DEVICES, or build it with a "
                                     "smaller --tp-size."));
  }
  std::vector<int> cards;
  for (int rank = 0; rank < num_ranks; ++rank) {
    const int card = cards.emplace_back((first + rank) % count);
    if (kind_of_card(card) == kind_of_card(first)) continue;
    throw std::runtime_error(message("an engine's ranks need GPUs of one kind, but GPU ", first,
                                     " is ", kind_of_card(first), " and GPU ", card, " is ",
                                     kind_of_card(card), ". Choose with CUDA_VISIBLE_DEVICES."));
  }
  return cards;
}

std::string kind_of_card(int card) {
  const auto attribute = [card](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, card), "reading the device's properties");
    return value;
  };
  return message("sm_", attribute(cudaDevAttrComputeCapabilityMajor),
                 attribute(cudaDevAttrComputeCapabilityMinor), " with ",
                 attribute(cudaDevAttrMultiProcessorCount), " multiprocessors");
}

Processor describe_current_card() {
  int card = 0;
  int driver = 0;
  int count = 0;
  cudaDeviceProp properties{};
  check(cudaGetDevice(&card), "finding the current device");
  check(cudaDriverGetVersion(&driver), "reading the driver's version");
  check(cudaGetDeviceCount(&count), "counting the GPUs");
  check(cudaGetDeviceProperties(&properties, card), "reading the device's properties");
  const std::string_view name = properties.name;
  return {.name = message(name, " (CUDA ", version_name(driver), " driver)"),
          .count = count,
          .is_emulated = name.starts_with("Emulated")};
}

}  // namespace trtstack::cuda
