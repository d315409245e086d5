// Writes adapters into a card's pool, beside the steps.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "backends/cuda/handles.h"
#include "backends/cuda/memory.h"
#include "common/half_type.h"

namespace trtstack::cuda {

template <class T>
void write_adapter_row(std::span<const float> values, float factor, bool /*in_float32*/,
                       std::byte* first) {
  std::ranges::transform(values, reinterpret_cast<T*>(first),
                         [factor](float value) { return T(value * factor); });
}

inline AdapterFormat adapter_format_for(HalfType type) {
  return {.rank_multiple = kAdapterRankTile,
          .write_row = type == HalfType::kBFloat16 ? write_adapter_row<__nv_bfloat16>
                                                   : write_adapter_row<__half>};
}

// One thread at a time uses it. It has a stream of its own and allocates nothing after it is made,
// so it waits for no step and disturbs no capture.
class AdapterUploader {
 public:
  // The card is current. The allocator outlives this.
  explicit AdapterUploader(Allocator& allocator)
      : card_(current_card()), stream_(make_stream()), staging_(allocator.pinned(kPieceBytes)) {}

  void write(std::byte* destination, std::span<const std::byte> source) {
    check(cudaSetDevice(card_), "choosing the device");
    for (std::size_t done = 0; done < source.size(); done += kPieceBytes) {
      const std::size_t bytes = std::min(kPieceBytes, source.size() - done);
      std::memcpy(staging_.get(), source.data() + done, bytes);
      check(cudaMemcpyAsync(destination + done, staging_.get(), bytes, cudaMemcpyHostToDevice,
                            stream_.get()),
            "uploading an adapter");
      check(cudaStreamSynchronize(stream_.get()), "uploading an adapter");
    }
  }

 private:
  // A step's own upload waits for the copy engine for no longer than this takes.
  static constexpr std::size_t kPieceBytes = std::size_t{2} << 20U;

  int card_;
  Stream stream_;
  DeviceBuffer staging_;
};

}  // namespace trtstack::cuda
