// The file in which the processes that share a disk tier's folder keep what they must agree on.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "kv_cache/tiers/block_key.h"
#include "kv_cache/tiers/stores/private_folder.h"

namespace trtstack {

inline constexpr const char* kLedgerName = "trtstack-kv.ledger";

struct LedgerRecord {
  std::uint64_t used_bytes = 0;  // a kill can leave it too high, but not too low
  std::uint64_t max_bytes = 0;
  Digest secret{};  // keys the names of the folder's files
};

// Holds the folder's lock for as long as it lives. Throws StoreUnavailable if the lock does not
// come free.
class Ledger {
 public:
  explicit Ledger(const PrivateFolder& folder);
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;
  ~Ledger();

  // Unset if the ledger is new or torn.
  std::optional<LedgerRecord> read() const;
  void write(const LedgerRecord& record) const;

 private:
  std::filesystem::path path_;
  Descriptor file_;
};

// It needs no lock, since a ledger's secret never changes. Unset where read() is.
std::optional<Digest> read_folder_secret(const PrivateFolder& folder);
Digest make_folder_secret();

}  // namespace trtstack
