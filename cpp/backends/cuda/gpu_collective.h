// The collectives of both GPU targets. A Communicator moves the data, and our kernels combine it.
#pragma once

#include <memory>
#include <span>

#include "backends/cuda/communicator.h"
#include "backends/cuda/memory.h"
#include "collective/combine.h"

namespace trtstack::cuda {

// These change an all-reduce's traffic and number of launches, never its bits.
struct AllReduceSizes {
  std::size_t workspace_bytes = std::size_t{32} << 20U;     // a longer array goes in pieces
  std::size_t most_gathered_bytes = std::size_t{1} << 20U;  // for all ranks' inputs together
};

// It sums 16-bit values, a multiple of 8 at a time. Its calls are enqueued, and can be captured.
class GpuCollective final : public Collective {
 public:
  // Every rank makes its own at the same time, with its card current. The allocator outlives this.
  GpuCollective(const Membership& membership, std::span<const int> cards, int max_outputs,
                Allocator& allocator, cudaStream_t stream, const AllReduceSizes& sizes = {});

  // Of device memory, for each of `max_outputs`: a row of every rank's logits, and the joined one.
  static std::size_t bytes_per_output(std::span<const Plan> plans);

  void all_reduce(DataType type, const void* input, void* output, std::size_t count,
                  DeviceQueue queue) override;
  void gather_logits(const float* logits, int rows, DeviceQueue queue) override;
  const float* whole_logits() const override { return join_.output; }
  StepDeadline& deadline() { return communicator_->deadline(); }

 private:
  struct Piece {
    HalfType type;
    const std::byte* input;
    std::byte* output;
    cudaStream_t stream;
  };

  void set_up_logits(std::span<const Plan> plans, int max_outputs, Allocator& allocator,
                     cudaStream_t stream);
  void connect(cudaStream_t stream);
  std::size_t largest_part() const;
  // These sum the front of `bytes`, and return how much that was.
  std::size_t sum_everywhere(const Piece& piece, std::size_t bytes);
  std::size_t sum_in_slices(const Piece& piece, std::size_t bytes);

  int rank_;
  int num_ranks_;
  AllReduceSizes sizes_;
  DeviceBuffer workspace_;
  DeviceBuffer logit_ranges_;
  DeviceBuffer logit_parts_;
  DeviceBuffer whole_logits_;
  JoinLogitsArguments join_;
  std::unique_ptr<Communicator> communicator_;
};

}  // namespace trtstack::cuda
