#include "backends/cuda/card.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "backends/cuda/handles.h"
#include "common/device_properties.h"
#include "support/message.h"

namespace trtstack::cuda {
namespace {

constexpr int kOldestSm = 80;
// The first and last of each run of cards that this library has code for.
constexpr std::pair<int, int> kServedSms[] = {TRTSTACK_SERVED_SMS};

std::string version_name(int version) { return message(version / 1000, ".", version % 1000 / 10); }

}  // namespace

std::string compiled_for() {
  return message("CUDA ", version_name(CUDART_VERSION), ", for ", TRTSTACK_ARCHITECTURES);
}

std::optional<std::string> driver_mismatch(int driver_version) {
  if (driver_version / 1000 >= CUDART_VERSION / 1000) return std::nullopt;
  const bool can_be_recompiled = driver_version / 1000 == 12;
  return message(
      "the NVIDIA driver supports CUDA ", version_name(driver_version),
      " and trtstack was compiled for ", version_name(CUDART_VERSION), ". Update the driver",
      can_be_recompiled ? ", or reinstall trtstack here with the CUDA 12.8 or 12.9 toolkit" : "");
}

std::optional<std::string> card_mismatch(int sm) {
  if (sm < kOldestSm) {
    return message("the GPU is sm_", sm, " and the kernels need sm_", kOldestSm,
                   " or newer. Choose another with CUDA_VISIBLE_DEVICES");
  }
  const auto holds_card = [sm](const auto& run) { return run.first <= sm && sm <= run.second; };
  if (std::ranges::any_of(kServedSms, holds_card)) return std::nullopt;
  return message("the GPU is sm_", sm, " and trtstack was compiled for ", TRTSTACK_ARCHITECTURES,
                 ". Reinstall it on this machine (`pip install .` in its source folder)");
}

int find_card(std::string_view target) {
  const auto refuse = [&](const auto&... cause) {
    throw std::runtime_error(message("this engine is for the ", target, " target, but ", cause...,
                                     ", or build the engine with `--target cpu`."));
  };
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "reading the driver's version");
  if (driver == 0) refuse("no NVIDIA driver was found. Install one");
  if (const auto mismatch = driver_mismatch(driver)) refuse(*mismatch);
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    refuse("no GPU can be used (", cudaGetErrorString(status),
           "). Check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  if (const auto mismatch = card_mismatch(current_device_properties().sm)) refuse(*mismatch);
  return current_card();
}

std::vector<int> choose_cards(int first, int num_ranks) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "counting the GPUs");
  require(count >= num_ranks, "this engine needs ", num_ranks, " GPUs, one for each rank, and ",
          count, count == 1 ? " is" : " are",
          " visible. Check CUDA_VISIBLE_DEVICES, or build it with a smaller --tp-size.");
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
  return message("sm_", attribute_of(card, cudaDevAttrComputeCapabilityMajor),
                 attribute_of(card, cudaDevAttrComputeCapabilityMinor), " with ",
                 attribute_of(card, cudaDevAttrMultiProcessorCount), " multiprocessors");
}

Processor describe_current_card() {
  int driver = 0;
  int count = 0;
  cudaDeviceProp properties{};
  check(cudaDriverGetVersion(&driver), "reading the driver's version");
  check(cudaGetDeviceCount(&count), "counting the GPUs");
  check(cudaGetDeviceProperties(&properties, current_card()), "reading the device's properties");
  const std::string_view name = properties.name;
  return {.name = message(name, " (CUDA ", version_name(driver), " driver)"),
          .count = count,
          .is_emulated = name.starts_with("Emulated")};
}

}  // namespace trtstack::cuda
