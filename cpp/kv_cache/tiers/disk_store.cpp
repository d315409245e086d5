// A file for each value, which appears by renaming and whose time is that of its last use. Writers,
// of any process, take turns by locking the ledger, which counts the bytes in the folder. A kill
// can leave that count too high but not too low, and making room counts afresh. Nothing is synced:
// what a power cut tears fails its checksum.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <string_view>
#include <system_error>
#include <thread>
#include <tuple>

#include "kv_cache/tiers/block_store.h"
#include "kv_cache/tiers/descriptor.h"
#include "runtime/arithmetic.h"
#include "runtime/message.h"

namespace trtstack {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kBlockSuffix = ".kv";
constexpr mode_t kOwnerOnly = 0600;  // KV tells much about a prompt

std::size_t space_for(std::size_t file_bytes) { return round_up(file_bytes, kDiskPageBytes); }

[[noreturn]] void throw_file_error(const char* action, const fs::path& path) {
  const int error = errno;
  throw std::system_error(error, std::generic_category(), message("cannot ", action, " ", path));
}

// The folder may hold other things, which are left alone.
bool is_block_name(const std::string& name) {
  constexpr std::size_t kDigits = 2 * sizeof(BlockKey);
  return name.find_first_not_of("0123456789abcdef") == kDigits &&
         name.substr(kDigits) == kBlockSuffix;
}

// Holds the folder's lock for as long as it lives.
class Ledger {
 public:
  explicit Ledger(const fs::path& folder) : path_(folder / "trtstack-kv.ledger") {
    fs::create_directories(folder);  // each time, since removing it is how to clear the cache
    file_ = Descriptor(open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, kOwnerOnly));
    if (!file_) throw_file_error("open", path_);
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
  ~Ledger() { flock(file_.get(), LOCK_UN); }  // closing would not, if a forked child has the file

  std::optional<std::uint64_t> read() const {
    std::uint64_t bytes = 0;
    if (pread(file_.get(), &bytes, sizeof(bytes), 0) != sizeof(bytes)) return std::nullopt;
    return bytes;
  }

  void write(std::uint64_t bytes) const {
    if (pwrite(file_.get(), &bytes, sizeof(bytes), 0) < 0) throw_file_error("write", path_);
  }

 private:
  fs::path path_;
  Descriptor file_;
};

class DiskStore final : public BlockStore {
 public:
  DiskStore(const fs::path& folder, std::size_t max_bytes)
      : folder_(fs::absolute(folder)),
        incoming_(folder_ / "trtstack-kv.incoming"),
        max_bytes_(max_bytes) {
    try {
      make_room(Ledger(folder_), 0);
    } catch (const StoreUnavailable&) {  // NOLINT(bugprone-empty-catch): put() will see to it
    } catch (const std::system_error& error) {
      // A full disk can still be read.
      if (error.code() == std::errc::no_space_on_device) return;
      throw std::invalid_argument(
          message("disk_cache_path ", folder, " cannot be used: ", error.code().message()));
    }
  }

  // Last key first, so that the end of a prefix is forgotten before its start.
  std::vector<bool> touch(std::span<const BlockKey> keys) override {
    std::vector<bool> found(keys.size());
    for (std::size_t i = keys.size(); i-- > 0;) found[i] = mark_as_used(path_of(keys[i]));
    return found;
  }

  std::optional<std::size_t> get(const BlockKey& key, std::span<std::byte> buffer) override {
    const fs::path path = path_of(key);
    const Descriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    if (!file && errno == ENOENT) return std::nullopt;
    struct stat status{};
    if (!file || fstat(file.get(), &status) != 0) throw_file_error("open", path);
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
    if (space > max_bytes_) throw std::length_error("a block is larger than the cache");
    const fs::path path = path_of(key);
    const Ledger ledger(folder_);
    const std::size_t before = make_room(ledger, space);
    record(ledger, before + space);
    try {
      write_incoming(value);
      const std::size_t replaced = space_of(path);
      fs::rename(incoming_, path);
      if (replaced > 0) record(ledger, before + space - std::min(before, replaced));
    } catch (...) {
      unlink(incoming_.c_str());
      record(ledger, before);
      throw;
    }
  }

  void erase(const BlockKey& key) override { unlink(path_of(key).c_str()); }

  std::size_t used_bytes() const override { return used_bytes_; }

 private:
  fs::path path_of(const BlockKey& key) const { return folder_ / to_hex(key).append(kBlockSuffix); }

  static std::size_t space_of(const fs::path& path) {
    struct stat status{};
    return stat(path.c_str(), &status) == 0 ? space_for(status.st_size) : 0;
  }

  // The kernel's own stamps are too coarse to order the blocks of one prompt.
  static bool mark_as_used(const fs::path& path) {
    std::error_code error;
    fs::last_write_time(path, fs::file_time_type::clock::now(), error);
    return !error;
  }

  void record(const Ledger& ledger, std::size_t bytes) {
    ledger.write(bytes);
    used_bytes_ = bytes;
  }

  void write_incoming(std::span<const std::byte> value) const {
    const Descriptor file(
        open(incoming_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, kOwnerOnly));
    if (!file) throw_file_error("create", incoming_);
    while (!value.empty()) {
      const ssize_t count = write(file.get(), value.data(), value.size());
      if (count < 0) throw_file_error("write", incoming_);
      value = value.subspan(count);
    }
    mark_as_used(incoming_);
  }

  // Returns the bytes in use. It frees a tenth at a time, since it has to list the folder.
  std::size_t make_room(const Ledger& ledger, std::size_t wanted) {
    const std::size_t limit = max_bytes_ - wanted;
    if (const auto counted = ledger.read(); counted && *counted <= limit) {
      return used_bytes_ = *counted;
    }
    std::vector<std::tuple<fs::file_time_type, std::string, std::size_t>> files;
    std::size_t used = 0;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
      std::string name = entry.path().filename();
      if (!is_block_name(name)) continue;
      std::error_code vanished;
      const std::size_t space = space_of(entry);
      files.emplace_back(entry.last_write_time(vanished), std::move(name), space);
      used += space;
    }
    std::ranges::sort(files);
    for (const auto& [time, name, space] : files) {
      if (used <= std::min(limit, max_bytes_ - max_bytes_ / 10)) break;
      fs::remove(folder_ / name);
      used -= space;
    }
    record(ledger, used);
    return used;
  }

  const fs::path folder_;
  const fs::path incoming_;  // one name, so that killed writers leave no litter
  const std::size_t max_bytes_;
  std::atomic<std::size_t> used_bytes_ = 0;  // as of this process's last write
};

}  // namespace

std::unique_ptr<BlockStore> open_disk_store(const std::filesystem::path& folder,
                                            std::size_t max_bytes) {
  if (folder.empty()) throw std::invalid_argument("disk_cache_path is empty");
  return std::make_unique<DiskStore>(folder, max_bytes);
}

}  // namespace trtstack
