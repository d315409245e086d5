#include "kv_cache/tiers/stores/disk_ledger.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <system_error>
#include <thread>
#include <type_traits>

#include "kv_cache/tiers/stores/block_store.h"
#include "support/message.h"

namespace trtstack {
namespace {

static_assert(std::has_unique_object_representations_v<LedgerRecord>);

// A power cut can leave a file short, or full of zeros.
std::optional<LedgerRecord> read_record(const Descriptor& file) {
  LedgerRecord record;
  const bool whole = pread(file.get(), &record, sizeof(record), 0) == sizeof(record);
  return whole && record.max_bytes > 0 ? std::optional(record) : std::nullopt;
}

}  // namespace

Ledger::Ledger(const PrivateFolder& folder)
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

// Closing would not unlock it, if a forked child has the file.
Ledger::~Ledger() { flock(file_.get(), LOCK_UN); }

std::optional<LedgerRecord> Ledger::read() const { return read_record(file_); }

void Ledger::write(const LedgerRecord& record) const {
  if (pwrite(file_.get(), &record, sizeof(record), 0) < 0) throw_file_error("write", path_);
}

std::optional<Digest> read_folder_secret(const PrivateFolder& folder) {
  const Descriptor file = folder.open_file(kLedgerName, O_RDONLY | O_NONBLOCK);
  const auto record = file ? read_record(file) : std::nullopt;
  return record ? std::optional(record->secret) : std::nullopt;
}

Digest make_folder_secret() {
  Digest secret;
  if (getentropy(secret.data(), secret.size()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot get random bytes");
  }
  return secret;
}

}  // namespace trtstack
