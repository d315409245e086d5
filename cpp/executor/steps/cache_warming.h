// A step's host time is mostly cache misses: each sequence's state lies apart, and has gone cold
// while the device worked. Always inlined, since GCC drops a call that only prefetches.
#pragma once

#include <cstddef>
#include <span>

#include "executor/steps/planned_step.h"

namespace trtstack {

template <typename T>
[[gnu::always_inline]] inline void prefetch(const T* first, std::size_t count = 1) {
  constexpr std::size_t kCacheLine = 64;
  const std::span<const std::byte> bytes = std::as_bytes(std::span(first, count));
  for (std::size_t i = 0; i < bytes.size(); i += kCacheLine) __builtin_prefetch(&bytes[i]);
  if (count > 0) __builtin_prefetch(&bytes.back());
}

// For a loop over a step's slices. Each stage follows pointers that the one before has fetched.
[[gnu::always_inline]] inline void warm_cache_ahead(std::span<const StepSlice> upcoming) {
  constexpr std::size_t kStage = 3;
  if (upcoming.size() <= 3 * kStage) return;
  prefetch(upcoming[3 * kStage].sequence);

  const Sequence& later = *upcoming[2 * kStage].sequence;
  prefetch(later.request);
  prefetch(&later.tokens.back());
  prefetch(later.kv.tables().data(), later.kv.tables().size());

  const Sequence& sooner = *upcoming[kStage].sequence;
  __builtin_prefetch(sooner.request->rules.end_ids.data());
  for (const auto& table : sooner.kv.tables()) {
    prefetch(table.blocks.data() + table.first_held, table.num_held());
  }
}

}  // namespace trtstack
