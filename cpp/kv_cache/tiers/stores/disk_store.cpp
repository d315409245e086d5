// A file for each value, which appears by renaming and whose time is that of its last use. Writers,
// of any process, take turns by locking the ledger. Every call reads the ledger anew, since it
// may have been replaced. Nothing is synced: what a power cut tears fails
// its checksum.
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <limits>
#include <mutex>
#include <string_view>
#include <system_error>
#include <utility>

#include "kv_cache/tiers/stores/block_store.h"
#include "kv_cache/tiers/stores/disk_ledger.h"
#include "kv_cache/tiers/stores/private_folder.h"
#include "support/arithmetic.h"
#include "support/message.h"

namespace trtstack {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kBlockSuffix = ".kv";
constexpr const char* kIncomingName = "trtstack-kv.incoming";  // one, so kills leave no litter
constexpr std::size_t kDefaultDiskBytes = std::size_t{16} << 30U;
// A tenth of the file system is left free, or this much if that is less.
constexpr std::uintmax_t kMaxFreeFloor = std::uintmax_t{2} << 30U;

std::size_t space_for(std::size_t file_bytes) { return round_up(file_bytes, kDiskPageBytes); }

// Room is made a tenth at a time, since it takes a listing of the folder.
std::size_t less_a_tenth(std::size_t bytes) { return bytes - bytes / 10; }

std::string file_name_of(const Digest& secret, const BlockKey& key) {
  return to_hex(keyed_name(secret, key)).append(kBlockSuffix);
}

// Unset unless it is a block's file. The folder may hold other things, which are left alone.
std::optional<struct stat> block_status(const PrivateFolder& folder, const std::string& name) {
  constexpr std::size_t kDigits = 2 * sizeof(BlockKey);
  const bool is_named_so =
      name.find_first_not_of("0123456789abcdef") == kDigits && name.substr(kDigits) == kBlockSuffix;
  return is_named_so ? folder.file_status(name) : std::nullopt;
}

// A folder that also has other uses keeps its mode. Its listing tells nothing of any prompt.
void restrict_if_dedicated(const PrivateFolder& folder) {
  for (const std::string& name : folder.names()) {
    if (name != kLedgerName && name != kIncomingName && !name.ends_with(kBlockSuffix)) return;
  }
  folder.close_to_others();
}

// The kernel's own stamps are too coarse to order the blocks of one prompt.
bool mark_as_used(const PrivateFolder& folder, const std::string& name) {
  std::array<timespec, 2> times = {timespec{.tv_nsec = UTIME_OMIT}};
  clock_gettime(CLOCK_REALTIME, &times[1]);
  return utimensat(folder.descriptor(), name.c_str(), times.data(), AT_SYMLINK_NOFOLLOW) == 0;
}

bool remove_file(const PrivateFolder& folder, const std::string& name) {
  return unlinkat(folder.descriptor(), name.c_str(), 0) == 0 || errno == ENOENT;
}

struct BlockFile {
  std::pair<std::int64_t, std::int64_t> last_use;  // seconds and nanoseconds
  std::string name;
  std::size_t space;
};

struct BlockListing {
  std::vector<BlockFile> oldest_first;
  std::size_t space = 0;
};

BlockListing list_blocks(const PrivateFolder& folder) {
  BlockListing listing;
  for (std::string& name : folder.names()) {
    const auto status = block_status(folder, name);
    if (!status) continue;
    listing.oldest_first.push_back({{status->st_mtim.tv_sec, status->st_mtim.tv_nsec},
                                    std::move(name),
                                    space_for(status->st_size)});
    listing.space += listing.oldest_first.back().space;
  }
  std::ranges::sort(listing.oldest_first, {}, &BlockFile::last_use);
  return listing;
}

// What the blocks may take, with the floor of free space kept. Throws if other files have taken so
// much that one round of eviction would not do.
std::size_t room_on_disk(const PrivateFolder& folder, std::size_t used, std::size_t wanted) {
  struct statvfs disk{};
  if (fstatvfs(folder.descriptor(), &disk) != 0) throw_file_error("measure", folder.path());
  if (disk.f_blocks == 0) return std::numeric_limits<std::size_t>::max();  // it does not say
  const std::uintmax_t available = disk.f_bavail * disk.f_frsize;
  const std::uintmax_t floor =
      std::min<std::uintmax_t>(disk.f_blocks * disk.f_frsize / 10, kMaxFreeFloor);
  if (used + available < floor + std::max(less_a_tenth(used), wanted)) {
    throw std::runtime_error(
        message("the disk of ", folder.path(), " is left with ", mebibytes(available), " free"));
  }
  return used + available - floor;
}

// Counts afresh before it removes anything.
void evict_to_fit(const PrivateFolder& folder, LedgerRecord& record, std::size_t limit,
                  std::size_t wanted) {
  if (record.used_bytes <= limit - wanted) return;
  const BlockListing listing = list_blocks(folder);
  record.used_bytes = listing.space;
  for (const BlockFile& file : listing.oldest_first) {
    if (record.used_bytes <= std::min(limit - wanted, less_a_tenth(limit))) break;
    if (!remove_file(folder, file.name)) throw_file_error("remove a file of", folder.path());
    record.used_bytes -= file.space;
  }
}

void write_block(const PrivateFolder& folder, const std::string& name,
                 std::span<const std::byte> value) {
  {
    const Descriptor file = folder.open_file(kIncomingName, O_WRONLY | O_CREAT | O_TRUNC);
    while (!value.empty()) {
      const ssize_t count = write(file.get(), value.data(), value.size());
      if (count < 0) throw_file_error("write to", folder.path());
      value = value.subspan(count);
    }
    mark_as_used(folder, kIncomingName);
  }
  if (renameat(folder.descriptor(), kIncomingName, folder.descriptor(), name.c_str()) != 0) {
    throw_file_error("rename a file of", folder.path());
  }
}

class DiskStore final : public BlockStore {
 public:
  DiskStore(const fs::path& path, DiskSize size)
      : path_(fs::absolute(path)),
        asked_(size),
        max_bytes_(size.bytes.value_or(kDefaultDiskBytes)) {
    const auto refusal = [&](const std::string& cause) {
      return std::invalid_argument(message("disk_cache_path ", path, " cannot be used: ", cause));
    };
    try {
      const auto folder = held_folder(/*create=*/true);
      const Ledger ledger(*folder);
      restrict_if_dedicated(*folder);
      LedgerRecord record = current_record(*folder, ledger);
      evict_to_fit(*folder, record, record.max_bytes, 0);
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
    const auto folder = held_folder(/*create=*/false);
    const auto secret = folder ? Ledger::read_secret(*folder) : std::nullopt;
    if (!secret) return found;
    for (std::size_t i = keys.size(); i-- > 0;) {
      found[i] = mark_as_used(*folder, file_name_of(*secret, keys[i]));
    }
    return found;
  }

  std::optional<std::size_t> get(const BlockKey& key, std::span<std::byte> buffer) override {
    const auto folder = held_folder(/*create=*/false);
    const auto secret = folder ? Ledger::read_secret(*folder) : std::nullopt;
    if (!secret) return std::nullopt;
    const Descriptor file = folder->open_file(file_name_of(*secret, key), O_RDONLY | O_NONBLOCK);
    if (!file) return std::nullopt;
    struct stat status{};
    if (fstat(file.get(), &status) != 0) throw_file_error("read from", path_);
    if (status.st_size != std::ssize(buffer)) return status.st_size;
    for (std::size_t done = 0; done < buffer.size();) {
      const ssize_t count = read(file.get(), &buffer[done], buffer.size() - done);
      if (count < 0) throw_file_error("read from", path_);
      if (count == 0) return done;
      done += count;
    }
    return buffer.size();
  }

  void put(const BlockKey& key, std::span<const std::byte> value) override {
    const std::size_t space = space_for(value.size());
    const auto folder = held_folder(/*create=*/true);
    const Ledger ledger(*folder);
    LedgerRecord record = current_record(*folder, ledger);
    if (space > record.max_bytes) throw std::length_error("a block is larger than the cache");
    const std::size_t room = room_on_disk(*folder, record.used_bytes, space);
    evict_to_fit(*folder, record, std::min(record.max_bytes, room), space);
    const LedgerRecord before = record;
    record.used_bytes += space;
    save(ledger, record);
    try {
      const std::string name = file_name_of(record.secret, key);
      const auto replaced = folder->file_status(name);
      write_block(*folder, name, value);
      if (!replaced) return;
      record.used_bytes -= std::min(before.used_bytes, space_for(replaced->st_size));
      save(ledger, record);
    } catch (...) {
      remove_file(*folder, kIncomingName);
      save(ledger, before);
      throw;
    }
  }

  void erase(const BlockKey& key) override {
    const auto folder = held_folder(/*create=*/false);
    const auto secret = folder ? Ledger::read_secret(*folder) : std::nullopt;
    if (secret) remove_file(*folder, file_name_of(*secret, key));
  }

  std::size_t used_bytes() const override { return used_bytes_; }
  std::size_t max_bytes() const override { return max_bytes_; }

 private:
  // The path is followed again only once the folder is removed, which is how to clear the cache.
  std::shared_ptr<const PrivateFolder> held_folder(bool create) {
    const std::lock_guard lock(mutex_);
    if (!folder_ || !folder_->exists()) folder_ = PrivateFolder::open(path_, create);
    return folder_;
  }

  // A folder with no record keeps what it holds. The size that was asked for applies once, so that
  // processes do not undo each other's.
  LedgerRecord current_record(const PrivateFolder& folder, const Ledger& ledger) {
    std::optional<LedgerRecord> record = ledger.read();
    if (!record) {
      const std::size_t held = list_blocks(folder).space;
      record = LedgerRecord{held, std::max(max_bytes_.load(), held), make_folder_secret()};
    }
    if (!asked_.bytes || has_asked_) return *record;
    if (asked_.may_shrink || *asked_.bytes >= record->max_bytes) {
      record->max_bytes = *asked_.bytes;
    } else {
      const std::string notice =
          message("trtstack: ", path_, " keeps its limit of ", mebibytes(record->max_bytes),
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

  const fs::path path_;
  const DiskSize asked_;
  std::mutex mutex_;
  std::shared_ptr<const PrivateFolder> folder_;  // null while there is none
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
