// The inside of a KV pool.
#pragma once

#include <cstddef>
#include <type_traits>

#include "backends/cpu/kernels/kernel_set.h"
#include "backends/cpu/number_formats.h"
#include "runtime/device.h"

namespace trtstack::cpu {

// A pool is [block, layer, KV head] pages. A page holds V as [token, dimension], and then K as
// [panel of 16 tokens, dimension, token]. Both are thus panels for KernelSet::multiply_floats.
// V comes first because a last, partial panel of dimensions reads a little past its end.
class KvLayout {
 public:
  KvLayout(const KvGroup& group, int layer, int tokens_per_block)
      : dtype_(group.dtype),
        head_size_(group.head_size),
        element_bytes_(bytes_of(group.dtype, 1)),
        half_page_bytes_(element_bytes_ * head_size_ * tokens_per_block),
        layer_offset_(2 * half_page_bytes_ * group.num_kv_heads * layer),
        block_bytes_(group.bytes_per_token() * tokens_per_block) {}

  // The value of the token in `slot` of a block.
  std::byte* values(const KvPool& pool, BlockId block, int head, int slot) const {
    return pool.data + block * block_bytes_ + layer_offset_ + 2 * half_page_bytes_ * head +
           element_bytes_ * head_size_ * slot;
  }

  // The panel of keys that holds `slot`.
  std::byte* keys(const KvPool& pool, BlockId block, int head, int slot) const {
    return values(pool, block, head, slot - slot % kPanelRows) + half_page_bytes_;
  }

  void store(const KvPool& pool, BlockId block, int head, int slot, const float* key,
             const float* value) const {
    visit_float_type(dtype_, [&]<class Element>(Element) {
      if constexpr (!std::is_same_v<Element, Float8>) {
        auto* key_lane =
            reinterpret_cast<Element*>(keys(pool, block, head, slot)) + slot % kPanelRows;
        auto* value_row = reinterpret_cast<Element*>(values(pool, block, head, slot));
        for (int i = 0; i < head_size_; ++i) key_lane[i * kPanelRows] = Element(key[i]);
        for (int i = 0; i < head_size_; ++i) value_row[i] = Element(value[i]);
      }
    });
  }

 private:
  DataType dtype_;
  int head_size_;
  std::size_t element_bytes_;
  std::size_t half_page_bytes_;
  std::size_t layer_offset_;
  std::size_t block_bytes_;
};

}  // namespace trtstack::cpu
