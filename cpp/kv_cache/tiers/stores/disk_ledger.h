// The file in which the processes that share a disk tier's folder keep what they must agree on.
#pragma once

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <system_error>
#include <thread>
#include <type_traits>

#include "kv_cache/tiers/block_key.h"
#include "kv_cache/tiers/stores/block_store.h"
#include "kv_cache/tiers/stores/private_folder.h"
#include "support/message.h"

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
  explicit Ledger(const PrivateFolder& folder)
      : path_(folder.path() / kLedgerName), file_(folder.open_file(kLedgerName, O_RDWR | O_CREAT)) {
    const auto deadline = std::chrono::steady_clock::now() + kStoreTimeout;
    while (flock(file_.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK) throw_file_error("lock", path_);
      if (std::chrono::steady_clock::now() > deadline) {
        throw StoreUnavailable(message("another process keeps ", path_, " locked"));
      }
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;

  // Closing would not unlock it, if a forked child has the file.
  ~Ledger() { flock(file_.get(), LOCK_UN); }

  // Unset if the ledger is new or torn.
  std::optional<LedgerRecord> read() const { return read_record(file_); }

  void write(const LedgerRecord& record) const {
    if (pwrite(file_.get(), &record, sizeof(record), 0) < 0) throw_file_error("write", path_);
  }

  // It needs no lock, since a ledger's secret never changes. Unset where read() is.
  static std::optional<Digest> read_secret(const PrivateFolder& folder) {
    const Descriptor file = folder.open_file(kLedgerName, O_RDONLY | O_NONBLOCK);
    const auto record = file ? read_record(file) : std::nullopt;
    return record ? std::optional(record->secret) : std::nullopt;
  }

 private:
  static_assert(std::has_unique_object_representations_v<LedgerRecord>);

  // A power cut can leave a file short, or full of zeros.
  static std::optional<LedgerRecord> read_record(const Descriptor& file) {
    LedgerRecord record;
    const bool whole = pread(file.get(), &record, sizeof(record), 0) == sizeof(record);
    return whole && record.max_bytes > 0 ? std::optional(record) : std::nullopt;
  }

  std::filesystem::path path_;
  Descriptor file_;
};

inline Digest make_folder_secret() {
  Digest secret;
  if (getentropy(secret.data(), secret.size()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot get random bytes");
  }
  return secret;
}

}  // namespace trtstack
