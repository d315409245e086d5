#include "runtime/engine/file_hashes.h"

#include <sys/statvfs.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <future>
#include <iostream>
#include <stdexcept>
#include <utility>

#include "support/cache_folder.h"
#include "support/hasher.h"
#include "support/message.h"

namespace trtstack {
namespace {

constexpr std::int64_t kSmallestRemembered = 16U << 20U;  // a smaller one is hashed in 10 ms
constexpr std::int64_t kSmallestAnnounced = 1U << 30U;
constexpr std::size_t kHashedAtOnce = 4U << 20U;
constexpr std::int64_t kSecondNs = 1'000'000'000;

// Through the mapping, so that it is of the very bytes that are used.
bool has_its_hash(const RankFile& file) {
  Hasher hasher;
  for (auto rest = file.mapping.bytes(); !rest.empty();) {
    const auto piece = rest.first(std::min(rest.size(), kHashedAtOnce));
    hasher.add(piece);
    release_mapped_pages(piece);
    rest = rest.subspan(piece.size());
  }
  return to_hex(hasher.finish()) == file.sha256 && !file.mapping.has_become_zeros();
}

// Until then, another write could get the same times, since file systems' clocks are coarse.
bool has_settled(const FileVersion& version) {
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  const std::int64_t tick = version.changed_ns % kSecondNs != 0 ? kSecondNs / 20 : 2 * kSecondNs;
  return now.count() - tick > version.changed_ns;
}

// Empty where none is kept.
std::filesystem::path hash_record_of(const RankFile& file) {
  const FileVersion& version = file.mapping.version_when_opened();
  // An image, such as a squashfs, has whatever whole seconds its maker chose, even as ctime.
  struct statvfs disk{};
  const bool is_in_image = version.changed_ns % kSecondNs == 0 &&
                           statvfs(file.path.c_str(), &disk) == 0 && (disk.f_flag & ST_RDONLY) != 0;
  if (version.size < kSmallestRemembered || is_in_image) return {};
  const std::filesystem::path folder = open_cache_folder("hashes");
  return folder.empty() ? folder : folder / message(version.device, "-", version.inode);
}

void verify_rank_file(const RankFile& file) {
  const FileVersion& version = file.mapping.version_when_opened();
  const std::filesystem::path record = hash_record_of(file);
  const std::string entry =
      message(version.size, " ", version.modified_ns, " ", version.changed_ns, " ", file.sha256);
  if (message(std::ifstream(record).rdbuf()) == entry) return;

  const bool was_settled = has_settled(version);
  if (version.size >= kSmallestAnnounced) {
    std::cerr << message("trtstack: checking the hash of ", file.path.string(), "\n");
  }
  require(has_its_hash(file), "cannot use ", file.path.string(),
          ": it is damaged, and does not have the hash in config.json. "
          "Make an engine with `trtstack build MODEL -o DIR`.");
  if (!was_settled || file.mapping.version() != version) return;
  if ((record.empty() || !write_cache_file(record, entry)) && version.size >= kSmallestAnnounced) {
    std::cerr << "trtstack: that cannot be remembered, so every start repeats it. TRTSTACK_CACHE "
                 "should name a folder that only you can write to.\n";
  }
}

// As when a build has taken its place, or it is deleted.
bool has_only_other_links(FileVersion now, const FileVersion& before) {
  if (now.links == before.links) return false;
  now.links = before.links;
  now.changed_ns = before.changed_ns;
  return now == before;
}

}  // namespace

void verify_rank_files(const Engine& engine) {
  std::vector<std::future<void>> checks;
  checks.reserve(engine.files.size());
  for (const RankFile& file : engine.files) {
    checks.push_back(std::async(verify_rank_file, std::cref(file)));
  }
  for (std::future<void>& check : checks) check.get();
}

FileWatch::FileWatch(const Engine& engine) : engine_(engine) {
  for (const RankFile& file : engine.files) sound_.push_back(file.mapping.version_when_opened());
}

void FileWatch::check(bool was_read) {
  if (failure_) throw std::runtime_error(*failure_);
  for (std::size_t rank = 0; rank < sound_.size(); ++rank) {
    const RankFile& file = engine_.files[rank];
    const FileVersion now = file.mapping.version();
    const FileVersion before = std::exchange(sound_[rank], now);
    const bool is_same = now == before || has_only_other_links(now, before);
    if (is_same && !file.mapping.has_become_zeros()) continue;
    if (now.size != before.size || !has_its_hash(file) || file.mapping.version() != now) {
      failure_ = message(file.path.string(),
                         " was written over, cut short or lost while it was in use. Start again. "
                         "To replace an engine that is in use, build or move the new one into its "
                         "place.");
      std::cerr << message("trtstack: ", *failure_, "\n");
      throw std::runtime_error(*failure_);
    }
    if (was_read && now.modified_ns != before.modified_ns) {
      throw std::runtime_error(
          message(file.path.string(), " was written to while it was being read: try again"));
    }
  }
}

}  // namespace trtstack
