#include "backends/cuda/staging_buffer.h"

#include <stdexcept>

#include "common/check.h"
#include "support/arithmetic.h"

namespace trtstack::cuda {

StagingBuffer::StagingBuffer(Allocator& allocator, std::size_t floating_bytes,
                             std::size_t fixed_bytes)
    : anchor_(round_up(floating_bytes, kArrayAlignment)),
      size_(anchor_ + fixed_bytes),
      device_(allocator.device(size_, "a step's metadata (lower max_batch_size)")) {
  for (DeviceBuffer& slot : slots_) slot = allocator.pinned(size_);
}

void StagingBuffer::begin(int slot) {
  host_ = slots_[slot].get();
  begin_ = end_ = upload_end_ = anchor_;
}

std::size_t StagingBuffer::take_fixed(std::size_t bytes) {
  const std::size_t offset = round_up(end_, kArrayAlignment);
  if (offset + bytes > size_) throw std::logic_error("a step is larger than the runner's limits");
  end_ = upload_end_ = offset + bytes;
  return offset;
}

std::size_t StagingBuffer::take_floating(std::size_t bytes) {
  const std::size_t padded = round_up(bytes, kArrayAlignment);
  if (padded > begin_) throw std::logic_error("a step is larger than the staging buffer");
  begin_ -= padded;
  return begin_;
}

void StagingBuffer::upload(cudaStream_t stream) const {
  check(cudaMemcpyAsync(base() + begin_, host_ + begin_, upload_end_ - begin_,
                        cudaMemcpyHostToDevice, stream),
        "uploading a step");
}

}  // namespace trtstack::cuda
