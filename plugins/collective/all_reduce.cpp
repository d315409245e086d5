#include "collective/all_reduce.h"

#include <stdexcept>

namespace trtstack::cuda {
namespace {

thread_local Collective* acting = nullptr;

}  // namespace

ActingRank::ActingRank(Collective* collective) { acting = collective; }

ActingRank::~ActingRank() { acting = nullptr; }

void launch_all_reduce(HalfType type, const void* input, void* output, std::size_t count,
                       cudaStream_t stream) {
  if (acting == nullptr) {
    throw std::runtime_error("an all-reduce runs only in trtstack's executor, with every rank");
  }
  acting->all_reduce(type == HalfType::kBFloat16 ? DataType::kBFloat16 : DataType::kFloat16, input,
                     output, count, stream);
}

}  // namespace trtstack::cuda
