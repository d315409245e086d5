#include "backends/cuda/gpu_collective.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "backends/cuda/kernel_loading.h"
#include "common/check.h"
#include "support/message.h"

namespace trtstack::cuda {
namespace {

constexpr std::size_t kValueBytes = 2;
constexpr std::size_t kVectorBytes = 16;

std::size_t whole_vectors(std::size_t bytes) { return bytes - bytes % kVectorBytes; }

}  // namespace

GpuCollective::GpuCollective(const Membership& membership, std::span<const int> cards,
                             int max_outputs, Allocator& allocator, cudaStream_t stream,
                             const AllReduceSizes& sizes)
    : rank_(membership.rank),
      num_ranks_(membership.group.size()),
      sizes_(sizes),
      workspace_(allocator.device(sizes.workspace_bytes, "the ranks' sums")) {
  load_kernels();
  set_up_logits(membership.plans, max_outputs, allocator, stream);
  communicator_ = open_communicator(membership, cards);
  try {
    membership.group.meet(rank_);
    connect(stream);
  } catch (const std::exception& error) {
    membership.group.fail(rank_, error.what());  // now: freeing memory waits for the stream
    throw;
  }
}

std::size_t GpuCollective::bytes_per_output(std::span<const Plan> plans) {
  return sizeof(float) * (plans.size() * widest_logits(plans) + whole_logits_width(plans.front()));
}

void GpuCollective::set_up_logits(std::span<const Plan> plans, int max_outputs,
                                  Allocator& allocator, cudaStream_t stream) {
  constexpr std::string_view kPurpose = "gathering logits (lower max_batch_size)";
  std::vector<LogitRange> ranges;
  for (const Plan& plan : plans) {
    ranges.push_back({plan.first_logit, plan.num_logits, plan.logits_width});
  }
  const std::size_t range_bytes = ranges.size() * sizeof(LogitRange);
  logit_ranges_ = allocator.device(range_bytes, kPurpose);
  check(cudaMemcpyAsync(logit_ranges_.get(), ranges.data(), range_bytes, cudaMemcpyHostToDevice,
                        stream),
        "uploading the ranks' ranges");

  const int widest = widest_logits(plans);
  const int whole_width = whole_logits_width(plans.front());
  logit_parts_ = allocator.device(sizeof(float) * num_ranks_ * max_outputs * widest, kPurpose);
  whole_logits_ = allocator.device(sizeof(float) * max_outputs * whole_width, kPurpose);
  join_ = {.parts = reinterpret_cast<const float*>(logit_parts_.get()),
           .ranges = reinterpret_cast<const LogitRange*>(logit_ranges_.get()),
           .num_ranks = num_ranks_,
           .widest = widest,
           .output = reinterpret_cast<float*>(whole_logits_.get()),
           .output_width = whole_width};
}

// NCCL connects, and takes memory, when it first uses an algorithm. That should not be during a
// capture, or after the KV cache has taken what was free.
void GpuCollective::connect(cudaStream_t stream) {
  std::byte* space = workspace_.get();
  for (const std::size_t bytes : {kVectorBytes, largest_part() / 2}) {
    communicator_->all_gather(space + rank_ * bytes, space, bytes, stream);
    if (num_ranks_ > 2) communicator_->all_to_all(space, space + num_ranks_ * bytes, bytes, stream);
  }
  check(cudaStreamSynchronize(stream), "connecting the GPUs");
}

std::size_t GpuCollective::largest_part() const {
  return whole_vectors(sizes_.workspace_bytes / num_ranks_);
}

void GpuCollective::all_reduce(DataType type, const void* input, void* output, std::size_t count,
                               DeviceQueue queue) {
  std::size_t left = count * kValueBytes;
  if (bytes_of(type, 1) != kValueBytes || left % kVectorBytes != 0) {
    throw std::runtime_error(message("an all-reduce takes a multiple of 8 16-bit values, not ",
                                     count, " of ", name_of(type)));
  }
  Piece piece{type == DataType::kBFloat16 ? HalfType::kBFloat16 : HalfType::kFloat16,
              static_cast<const std::byte*>(input), static_cast<std::byte*>(output),
              static_cast<cudaStream_t>(queue)};
  while (left > 0) {
    // Between two ranks, slices would move just as much.
    const bool gathers = num_ranks_ == 2 || left * num_ranks_ <= sizes_.most_gathered_bytes ||
                         left < num_ranks_ * kVectorBytes;
    const std::size_t done = gathers ? sum_everywhere(piece, left) : sum_in_slices(piece, left);
    piece.input += done;
    piece.output += done;
    left -= done;
  }
}

// One transfer, in which each rank receives every other's whole input.
std::size_t GpuCollective::sum_everywhere(const Piece& piece, std::size_t bytes) {
  const std::size_t part = std::min(bytes, largest_part());
  communicator_->all_gather(piece.input, workspace_.get(), part, piece.stream);
  launch_sum_ranks(piece.type, workspace_.get(), num_ranks_, part / kValueBytes, piece.output,
                   piece.stream);
  return part;
}

// Two transfers, in which each rank receives less than twice the input's size in all.
std::size_t GpuCollective::sum_in_slices(const Piece& piece, std::size_t bytes) {
  const std::size_t slice = std::min(whole_vectors(bytes / num_ranks_), largest_part());
  std::byte* own = piece.output + rank_ * slice;
  communicator_->all_to_all(piece.input, workspace_.get(), slice, piece.stream);
  launch_sum_ranks(piece.type, workspace_.get(), num_ranks_, slice / kValueBytes, own,
                   piece.stream);
  communicator_->all_gather(own, piece.output, slice, piece.stream);
  return slice * num_ranks_;
}

void GpuCollective::gather_logits(const float* logits, int rows, DeviceQueue queue) {
  if (rows == 0) return;
  auto* stream = static_cast<cudaStream_t>(queue);
  communicator_->all_gather(logits, logit_parts_.get(), sizeof(float) * rows * join_.widest,
                            stream);
  join_.rows = rows;
  launch_join_logits(join_, stream);
}

}  // namespace trtstack::cuda
