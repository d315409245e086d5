#include "fake_store.h"

#include <chrono>
#include <memory>
#include <thread>
#include <utility>

#include "kv_cache/tiers/stores/block_store.h"
#include "runtime/sampling_spec.h"

namespace trtstack::testing {
namespace {

class FakeStore final : public BlockStore {
 public:
  FakeStore(FakeStoreState& state, std::shared_ptr<BlockStore> values)
      : state_(state), values_(std::move(values)) {}

  std::vector<bool> touch(std::span<const BlockKey> keys) override {
    dawdle();
    return values_->touch(keys);
  }

  std::optional<std::size_t> get(const BlockKey& key, std::span<std::byte> buffer) override {
    ++state_.num_reads;
    const std::lock_guard lock(state_.reads);
    dawdle();
    if (is_faulty()) return std::nullopt;
    const auto size = values_->get(key, buffer);
    if (is_faulty()) buffer[buffer.size() - 5] ^= std::byte{1};  // in the payload
    return size;
  }

  void put(const BlockKey& key, std::span<const std::byte> value) override {
    const std::lock_guard lock(state_.writes);
    dawdle();
    values_->put(key, value);
  }

  void erase(const BlockKey& key) override { values_->erase(key); }

 private:
  bool is_faulty() {
    return state_.faulty_every > 0 && mix_bits(++rolls_) % state_.faulty_every == 0;
  }

  void dawdle() {
    if (is_faulty()) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }

  FakeStoreState& state_;
  std::shared_ptr<BlockStore> values_;
  std::atomic<std::uint64_t> rolls_ = 0;
};

}  // namespace

std::string serve_fake_store(FakeStoreState& state) {
  const std::shared_ptr<BlockStore> values = open_host_store(std::size_t{1} << 20U);
  store_opener = [&state, values](const std::string&, StoreTtl) {
    return std::make_unique<FakeStore>(state, values);
  };
  return "fake://";
}

}  // namespace trtstack::testing
