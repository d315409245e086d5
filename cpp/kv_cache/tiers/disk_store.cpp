// A file for each value, which appears by renaming and whose time is that of its last use. Writers,
// of any process, take turns by locking the ledger. Every call checks the folder and reads the
// ledger anew, since either may have been replaced. Nothing is synced: what a power cut tears fails
// its checksum.
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <limits>
#include <string_view>
#include <system_error>

#include "kv_cache/tiers/block_store.h"
#include "kv_cache/tiers/disk_ledger.h"
#include "kv_cache/tiers/private_folder.h"
#include "runtime/arithmetic.h"
#include "runtime/message.h"

namespace trtstack {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kBlockSuffix = ".kv";
constexpr std::string_view kIncomingName = "trtstack-kv.incoming";  // one, so kills leave no litter
constexpr std::size_t kDefaultDiskBytes = std::size_t{16} << 30U;
// A tenth of the file system is left free, or this much if that is less.
constexpr std::uintmax_t kMaxFreeFloor = std::uintmax_t{2} << 30U;

std::size_t space_for(std::size_t file_bytes) { return round_up(file_bytes, kDiskPageBytes); }

// Room is made a tenth at a time, since it takes a listing of the folder.
std::size_t less_a_tenth(std::size_t bytes) { return bytes - bytes / 10; }

// The folder may hold other things, which are left alone.
bool is_block_file(const fs::directory_entry& entry) {
  constexpr std::size_t kDigits = 2 * sizeof(BlockKey);
  const std::string name = entry.path().filename();
  std::error_code vanished;
  return name.find_first_not_of("0123456789abcdef") == kDigits &&
         name.substr(kDigits) == kBlockSuffix && !entry.is_symlink(vanished) &&
         entry.is_regular_file(vanished);
}

// A folder that also has other uses keeps its mode. Its listing tells nothing of any prompt.
void restrict_if_dedicated(const fs::path& folder) {
  constexpr auto kOthers = fs::perms::group_all | fs::perms::others_all;
  if ((fs::status(folder).permissions() & kOthers) == fs::perms::none) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    if (name != kLedgerName && name != kIncomingName && !is_block_file(entry)) return;
  }
  fs::permissions(folder, kOthers, fs::perm_options::remove);
}

std::size_t space_of(const fs::path& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? space_for(status.st_size) : 0;
}

// The kernel's own stamps are too coarse to order the blocks of one prompt.
bool mark_as_used(const fs::path& path) {
  std::error_code error;
  fs::last_write_time(path, fs::file_time_type::clock::now(), error);
  return !error;
}

struct BlockFile {
  fs::file_time_type last_use;
  std::string name;
  std::size_t space;
};

struct BlockListing {
  std::vector<BlockFile> oldest_first;
  std::size_t space = 0;
};

BlockListing list_blocks(const fs::path& folder) {
  BlockListing listing;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (!is_block_file(entry)) continue;
    std::error_code vanished;
    listing.oldest_first.push_back(
        {entry.last_write_time(vanished), entry.path().filename(), space_of(entry)});
    listing.space += listing.oldest_first.back().space;
  }
  std::ranges::sort(listing.oldest_first, {}, &BlockFile::last_use);
  return listing;
}

class DiskStore final : public BlockStore {
 public:
  DiskStore(const fs::path& folder, DiskSize size)
      : folder_(fs::absolute(folder)),
        incoming_(folder_ / kIncomingName),
        asked_(size),
        max_bytes_(size.bytes.value_or(kDefaultDiskBytes)) {
    const auto refusal = [&](const std::string& cause) {
      return std::invalid_argument(message("disk_cache_path ", folder, " cannot be used: ", cause));
    };
    try {
      const Ledger ledger(folder_);
      restrict_if_dedicated(folder_);
      LedgerRecord record = current_record(ledger);
      evict_to_fit(record, record.max_bytes, 0);
      save(ledger, record);
    } catch (const StoreUnavailable&) {  // NOLINT(bugprone-empty-catch): put() will see to it
    } catch (const UntrustedPath& error) {
      throw refusal(error.what());
    } catch (const std::system_error& error) {
      // A full disk can still be read.
      if (error.code() != std::errc::no_space_on_device) throw refusal(error.code().message());
    }
  }

  // Last key first, so that the end of a prefix is forgotten before its start.
  std::vector<bool> touch(std::span<const BlockKey> keys) override {
    std::vector<bool> found(keys.size());
    const auto secret = read_folder_secret(folder_);
    if (!secret) return found;
    for (std::size_t i = keys.size(); i-- > 0;) found[i] = mark_as_used(path_of(*secret, keys[i]));
    return found;
  }

  std::optional<std::size_t> get(const BlockKey& key, std::span<std::byte> buffer) override {
    const auto secret = read_folder_secret(folder_);
    if (!secret) return std::nullopt;
    const fs::path path = path_of(*secret, key);
    const Descriptor file = open_private_file(path, O_RDONLY | O_NONBLOCK);
    if (!file) return std::nullopt;
    struct stat status{};
    if (fstat(file.get(), &status) != 0) throw_file_error("open", path);
    if (status.st_size != std::ssize(buffer)) return status.st_size;
    for (std::size_t done = 0; done < buffer.size();) {
      const ssize_t count = read(file.get(), &buffer[done], buffer.size() - done);
      if (count < 0) throw_file_error("read", path);
      if (count == 0) return done;
      done += count;
    }
    return buffer.size();
  }

  void put(const BlockKey& key, std::span<const std::byte> value) override {
    const std::size_t space = space_for(value.size());
    const Ledger ledger(folder_);
    LedgerRecord record = current_record(ledger);
    if (space > record.max_bytes) throw std::length_error("a block is larger than the cache");
    evict_to_fit(record, std::min(record.max_bytes, room_on_disk(record.used_bytes, space)), space);
    const LedgerRecord before = record;
    record.used_bytes += space;
    save(ledger, record);
    try {
      write_incoming(value);
      const fs::path path = path_of(record.secret, key);
      const std::size_t replaced = std::min(before.used_bytes, space_of(path));
      fs::rename(incoming_, path);
      record.used_bytes -= replaced;
      if (replaced > 0) save(ledger, record);
    } catch (...) {
      unlink(incoming_.c_str());
      save(ledger, before);
      throw;
    }
  }

  void erase(const BlockKey& key) override {
    if (const auto secret = read_folder_secret(folder_)) unlink(path_of(*secret, key).c_str());
  }

  std::size_t used_bytes() const override { return used_bytes_; }
  std::size_t max_bytes() const override { return max_bytes_; }

 private:
  fs::path path_of(const Digest& secret, const BlockKey& key) const {
    return folder_ / to_hex(keyed_name(secret, key)).append(kBlockSuffix);
  }

  // A folder with no record keeps what it holds. The size that was asked for applies once, so that
  // processes do not undo each other's.
  LedgerRecord current_record(const Ledger& ledger) {
    std::optional<LedgerRecord> record = ledger.read();
    if (!record) {
      const std::size_t held = list_blocks(folder_).space;
      record = LedgerRecord{held, std::max(max_bytes_.load(), held), make_folder_secret()};
    }
    if (!asked_.bytes || has_asked_) return *record;
    if (asked_.may_shrink || *asked_.bytes >= record->max_bytes) {
      record->max_bytes = *asked_.bytes;
    } else {
      const std::string notice =
          message("trtstack: ", folder_, " keeps its limit of ", mebibytes(record->max_bytes),
                  "; lowering it to ", mebibytes(*asked_.bytes),
                  " takes shrink_disk_cache (--shrink-disk-cache)\n");
      std::fputs(notice.c_str(), stderr);
    }
    save(ledger, *record);
    has_asked_ = true;
    return *record;
  }

  void save(const Ledger& ledger, const LedgerRecord& record) {
    ledger.write(record);
    used_bytes_ = record.used_bytes;
    max_bytes_ = record.max_bytes;
  }

  // What the blocks may take, with the floor of free space kept. Throws if other files have taken
  // so much that one round of eviction would not do.
  std::size_t room_on_disk(std::size_t used, std::size_t wanted) const {
    const fs::space_info disk = fs::space(folder_);
    if (disk.capacity == 0) return std::numeric_limits<std::size_t>::max();  // it does not say
    const std::uintmax_t floor = std::min(disk.capacity / 10, kMaxFreeFloor);
    if (used + disk.available < floor + std::max(less_a_tenth(used), wanted)) {
      throw std::runtime_error(
          message("the disk of ", folder_, " is left with ", mebibytes(disk.available), " free"));
    }
    return used + disk.available - floor;
  }

  // Counts afresh before it removes anything.
  void evict_to_fit(LedgerRecord& record, std::size_t limit, std::size_t wanted) const {
    if (record.used_bytes <= limit - wanted) return;
    const BlockListing listing = list_blocks(folder_);
    record.used_bytes = listing.space;
    for (const BlockFile& file : listing.oldest_first) {
      if (record.used_bytes <= std::min(limit - wanted, less_a_tenth(limit))) break;
      fs::remove(folder_ / file.name);
      record.used_bytes -= file.space;
    }
  }

  void write_incoming(std::span<const std::byte> value) const {
    const Descriptor file = open_private_file(incoming_, O_WRONLY | O_CREAT | O_TRUNC);
    while (!value.empty()) {
      const ssize_t count = write(file.get(), value.data(), value.size());
      if (count < 0) throw_file_error("write", incoming_);
      value = value.subspan(count);
    }
    mark_as_used(incoming_);
  }

  const fs::path folder_;
  const fs::path incoming_;
  const DiskSize asked_;
  std::atomic<bool> has_asked_ = false;
  // As of this process's last write.
  std::atomic<std::size_t> used_bytes_ = 0;
  std::atomic<std::size_t> max_bytes_;
};

}  // namespace

std::unique_ptr<BlockStore> open_disk_store(const std::filesystem::path& folder, DiskSize size) {
  if (folder.empty()) throw std::invalid_argument("disk_cache_path is empty");
  return std::make_unique<DiskStore>(folder, size);
}

}  // namespace trtstack
