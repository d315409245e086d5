#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "runtime/ranks/adapter_packing.h"
#include "runtime/ranks/rank.h"
#include "runtime/ranks/rank_threads.h"
#include "runtime/runner.h"

namespace trtstack {

// The AdapterAccess of the plan runner. What it is given outlives it.
class AdapterPools final : public AdapterAccess {
 public:
  AdapterPools(const Engine& engine, std::span<const std::unique_ptr<Rank>> ranks,
               RankThreads& threads)
      : engine_(engine), ranks_(ranks), threads_(threads) {}

  // Opens the pools now, if their size is given.
  void set_aside(const PeftCacheConfig& config) {
    if (!config.device_cache_size && !config.device_cache_percent) return;
    open([&](std::size_t free) {
      const auto share = static_cast<std::size_t>(static_cast<double>(free) *
                                                  config.device_cache_percent.value_or(1));
      if (!config.device_cache_size) return share;
      return config.device_cache_percent ? std::min(share, *config.device_cache_size)
                                         : *config.device_cache_size;
    });
  }

  std::size_t open_pool() override {
    if (bytes_) return *bytes_;
    const bool is_on_host = ranks_.front()->device().kv_grows_on_use();
    return open([&](std::size_t free) {
      return is_on_host ? std::min(free / 4, PeftCacheConfig::kDefaultHostBytes / ranks_.size())
                        : free / 2;
    });
  }

  PackedAdapter pack(const Adapter& adapter) const override {
    PackedAdapter packed;
    for (const Plan& plan : engine_.plans) packed.push_back(pack_adapter(adapter, plan, format()));
    return packed;
  }

  void upload(const PackedAdapter& adapter, AdapterPlace place) override {
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      ranks_[rank]->write_adapter(adapter[rank], place);
    }
  }

 private:
  AdapterFormat format() const {
    if (const auto own = ranks_.front()->device().adapter_format()) return *own;
    throw std::invalid_argument(
        "the tensorrt target takes no adapters: build with --target cuda, or merge one with "
        "`trtstack build ADAPTER`");
  }

  // size_for(bytes) takes the least that a rank has free.
  std::size_t open(const auto& size_for) {
    std::ignore = format();
    std::vector<std::size_t> free(ranks_.size());
    on_each_rank([&](int rank) {
      ranks_[rank]->device().prepare_for_adapters();
      free[rank] = ranks_[rank]->device().free_memory();
    });
    const std::size_t bytes = size_for(std::ranges::min(free));
    on_each_rank([&](int rank) { ranks_[rank]->place_adapter_pool(bytes); });
    bytes_ = bytes;
    return bytes;
  }

  // A lack of memory must not fail the ranks' group, which would end the engine.
  void on_each_rank(const RankThreads::Job& job) {
    std::vector<std::exception_ptr> errors(ranks_.size());
    threads_.run([&](int rank) {
      try {
        job(rank);
      } catch (const std::runtime_error&) {
        errors[rank] = std::current_exception();
      }
    });
    for (const std::exception_ptr& error : errors) {
      if (error) std::rethrow_exception(error);
    }
  }

  const Engine& engine_;
  std::span<const std::unique_ptr<Rank>> ranks_;
  RankThreads& threads_;
  std::optional<std::size_t> bytes_;  // of each rank's pool, once it is open
};

}  // namespace trtstack
