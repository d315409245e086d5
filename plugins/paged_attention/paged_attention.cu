#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>
#include <string>

#include "common/candidates.h"
#include "common/device_properties.h"
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "paged_attention/paged_attention.h"
#include "paged_attention/prefill_sm90.h"

namespace trtstack::cuda {
namespace {

using attention::Softmax;

constexpr int kMaxSeqLen = 1 << 30;
constexpr int kMaxStride = 1 << 23;  // offsets within a prefill item have 32 bits

[[noreturn]] void refuse(const std::string& needed, std::int64_t given) {
  throw std::invalid_argument("CUDA attention needs " + needed + ", not " + std::to_string(given));
}

// With its multiprocessors named.
AttentionConfig checked(AttentionConfig config) {
  const int size = config.head_size;
  if (size != 64 && size != 96 && size != 128 && size != 256 && size != 512) {
    refuse("a head size of 64, 96, 128, 256 or 512", size);
  }
  if (config.num_kv_heads < 1) refuse("at least one KV head", config.num_kv_heads);
  if (config.num_heads < 1 || config.num_heads % config.num_kv_heads != 0) {
    refuse("a number of heads that is a multiple of the " + std::to_string(config.num_kv_heads) +
               " KV heads",
           config.num_heads);
  }
  const int block = config.tokens_per_block;
  if (block < 16 || block > 256 || !std::has_single_bit(static_cast<unsigned>(block))) {
    refuse("tokens_per_block to be 16, 32, 64, 128 or 256", block);
  }
  if (config.window < 0) refuse("a window of 0 or more", config.window);
  if (config.chunked && (config.window == 0 || config.window % block != 0)) {
    refuse(
        "attention's chunks to be a multiple of tokens_per_block (" + std::to_string(block) + ")",
        config.window);
  }
  if (config.multiprocessors < 0) refuse("0 or more multiprocessors", config.multiprocessors);
  if (config.max_sequences < 1) refuse("a positive max_sequences", config.max_sequences);
  if (config.max_tokens < 1) refuse("a positive max_tokens", config.max_tokens);
  if (config.max_seq_len < 1 || config.max_seq_len > kMaxSeqLen) {
    refuse("a max_seq_len from 1 to " + std::to_string(kMaxSeqLen), config.max_seq_len);
  }
  if (config.multiprocessors == 0)
    config.multiprocessors = current_device_properties().multiprocessors;
  return config;
}

void check_arguments(const AttentionArguments& arguments, const AttentionConfig& config) {
  const int head_size = config.head_size;
  const int pairs = arguments.rope_pairs;
  if (arguments.rope_table != nullptr && (pairs < 1 || pairs % 4 != 0 || 2 * pairs > head_size)) {
    refuse("the rotated dimensions to be a multiple of 8 within the head size", 2 * pairs);
  }
  for (const std::int64_t stride : {arguments.qkv_stride, arguments.output_stride}) {
    if (stride < 1 || stride % 8 != 0 || stride > kMaxStride) {
      refuse("row strides that are multiples of 8 up to " + std::to_string(kMaxStride), stride);
    }
  }
  for (const float scale : {arguments.scale, arguments.k_scale, arguments.v_scale}) {
    if (!std::isfinite(scale) || scale <= 0) {
      throw std::invalid_argument("CUDA attention needs positive score, K and V scales, not " +
                                  std::to_string(scale));
    }
  }
  if (!std::isfinite(arguments.soft_cap) || arguments.soft_cap < 0) {
    throw std::invalid_argument("CUDA attention needs a positive soft cap, not " +
                                std::to_string(arguments.soft_cap));
  }
  if (arguments.soft_cap > 0 && !has_softmax(Softmax::kCapped, head_size)) {
    refuse("a head size of 128 or 256 for soft capping", head_size);
  }
  if (arguments.sinks != nullptr && !has_softmax(Softmax::kWithSinks, head_size)) {
    refuse("a head size of 64 for attention sinks", head_size);
  }
  if (arguments.shares_kv && !config.has_sharing_layers) {
    throw std::invalid_argument("CUDA attention was not set up for layers that share KV");
  }
}

int resident_blocks(const AttentionConfig& config, const attention::PersistentKernel& kernel) {
  constexpr std::size_t kReserved = 1024;  // of shared memory, by the driver, for each block
  const DeviceProperties device = current_device_properties();
  const auto fit = (device.max_shared_bytes + kReserved) / (kernel.shared_bytes + kReserved);
  return config.multiprocessors *
         std::clamp(static_cast<int>(fit), 1, kernel.max_blocks_per_multiprocessor);
}

void launch_persistent(const attention::PersistentKernel& kernel, int blocks, cudaStream_t stream,
                       const attention::KernelArguments& arguments) {
  launch(kernel.function, {dim3(blocks), dim3(attention::kThreads), kernel.shared_bytes}, stream,
         arguments);
}

}  // namespace

PagedAttention::PagedAttention(const AttentionConfig& config, int lookahead)
    : config_(checked(config)),
      has_wgmma_prefill_(TRTSTACK_HOPPER_KERNELS && current_device_properties().sm == 90 &&
                         attention::sm90::has_head_size(config.head_size)),
      planner_(config_, resident_blocks(config_, decode_kernel(config_, Softmax::kPlain)),
               resident_blocks(config_, prefill_kernel(config_, Softmax::kPlain)), lookahead) {}

std::size_t PagedAttention::block_bytes() const {
  const std::size_t element_bytes = config_.fp8_cache ? 1 : 2;
  return 2 * element_bytes * config_.head_size * config_.num_kv_heads * config_.tokens_per_block;
}

std::size_t PagedAttention::workspace_bytes() const {
  return std::max(planner_.workspace_bytes(),
                  has_wgmma_prefill_ ? attention::sm90::workspace_bytes(config_) : 0);
}

std::size_t PagedAttention::max_work_list_words() const { return planner_.max_words(); }

AttentionStep PagedAttention::plan(std::span<const AttentionSlice> slices,
                                   std::span<std::int32_t> work_list,
                                   std::span<const attention::RowRun> images) {
  return planner_.plan(slices, work_list, images);
}

void PagedAttention::launch_prefill(const AttentionStep& step, Softmax softmax,
                                    const attention::KernelArguments& arguments,
                                    cudaStream_t stream) const {
  if constexpr (TRTSTACK_HOPPER_KERNELS) {
    const Site site("paged prefill", step.num_prefill_tokens,
                    {{"heads", config_.num_heads},
                     {"kv_heads", config_.num_kv_heads},
                     {"size", config_.head_size},
                     {"type", config_.type},
                     {"fp8", config_.fp8_cache},
                     {"window", config_.window},
                     {"sinks", softmax == Softmax::kWithSinks},
                     {"split", step.num_long_items > 0}});
    if (has_wgmma_prefill_ && softmax != Softmax::kCapped && site.takes("attention/wgmma")) {
      return attention::sm90::launch_prefill(config_, step, arguments, stream);
    }
  }
  launch_persistent(prefill_kernel(config_, softmax), planner_.prefill_grid(step.num_prefill_items),
                    stream, arguments);
}

void PagedAttention::launch(const AttentionStep& step, const AttentionArguments& arguments,
                            cudaStream_t stream) const {
  using attention::PrefillItem;
  check_arguments(arguments, config_);
  const float k_scale = config_.fp8_cache ? arguments.k_scale : 1;
  const float v_scale = config_.fp8_cache ? arguments.v_scale : 1;
  const bool capped = arguments.soft_cap > 0;
  const Softmax softmax = capped                       ? Softmax::kCapped
                          : arguments.sinks != nullptr ? Softmax::kWithSinks
                                                       : Softmax::kPlain;
  const float score_scale = arguments.scale * k_scale * kLog2E;
  attention::KernelArguments packed{
      .qkv = static_cast<const std::uint16_t*>(arguments.qkv),
      .qkv_stride = static_cast<unsigned>(arguments.qkv_stride),
      .output = static_cast<std::uint16_t*>(arguments.output),
      .output_stride = static_cast<unsigned>(arguments.output_stride),
      .cache = static_cast<std::uint8_t*>(arguments.cache),
      .work_list = arguments.work_list,
      .prefill_items = nullptr,
      .block_tables = arguments.block_tables,
      .rope_table = arguments.rope_table,
      .workspace = static_cast<float*>(arguments.workspace),
      .prefill_work = step.num_prefill_items * planner_.num_packs(),
      .rope_pairs = arguments.rope_table != nullptr ? arguments.rope_pairs : 0,
      .num_heads = config_.num_heads,
      .num_kv_heads = config_.num_kv_heads,
      .group_size = config_.num_heads / config_.num_kv_heads,
      .pack_heads = planner_.pack_heads(),
      .packs_per_group = planner_.packs_per_group(),
      .block_bytes = static_cast<int>(block_bytes()),
      .block_shift = std::countr_zero(static_cast<unsigned>(config_.tokens_per_block)),
      .window = config_.window > 0 ? std::min(config_.window, kMaxSeqLen) : kMaxSeqLen,
      .score_scale = capped ? arguments.soft_cap * kLog2E : score_scale,
      .v_scale = v_scale,
      .inverse_k_scale = 1 / k_scale,
      .inverse_v_scale = 1 / v_scale,
      .bfloat16 = config_.type == HalfType::kBFloat16,
      .cap_scale = capped ? 2 * score_scale / arguments.soft_cap : 0,
      .sinks = arguments.sinks,
  };
  if (const int items = step.num_prefill_items + step.num_append_items; items > 0) {
    packed.prefill_items =
        reinterpret_cast<const PrefillItem*>(arguments.work_list + step.work_list_words) - items;
    if (!arguments.shares_kv) {
      cuda::launch(attention::append_kernel(config_),
                   {dim3(items, config_.num_kv_heads), dim3(attention::kThreads)}, stream, packed);
    }
  }
  if (step.num_prefill_items > 0) launch_prefill(step, softmax, packed, stream);
  if (step.num_decodes > 0) {
    if (arguments.shares_kv) packed.work_list += planner_.sharing_offset(step.num_decodes);
    launch_persistent(decode_kernel(config_, softmax), planner_.decode_grid(step.num_decodes),
                      stream, packed);
  }
}

}  // namespace trtstack::cuda
