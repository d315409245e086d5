#include "kv_cache/tiers/stores/private_folder.h"

#include <dirent.h>
#include <fcntl.h>

#include <cerrno>
#include <climits>
#include <cstdlib>
#include <system_error>

#include "support/message.h"

namespace trtstack {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kPrivateFolderMode = 0700;
constexpr mode_t kPrivateFileMode = 0600;
constexpr mode_t kWritesByOthers = 0022;
constexpr mode_t kAnyAccessByOthers = 0077;
constexpr int kMaxLinks = 40;  // Linux's own limit

[[noreturn]] void refuse_owner(const fs::path& path, const struct stat& status) {
  throw UntrustedPath(message(path, " belongs to another user (uid ", status.st_uid, ")"));
}

struct stat status_of(const Descriptor& file, const fs::path& path) {
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) throw_file_error("open", path);
  return status;
}

Descriptor open_at(int folder, const char* name, unsigned flags) {
  return Descriptor(
      openat(folder, name, static_cast<int>(flags | O_NOFOLLOW | O_CLOEXEC), kPrivateFileMode));
}

// Follows a path by descriptors, so that each part that is checked is the part that is used.
struct Walk {
  // False if a part is missing.
  bool follow(const fs::path& way) {
    for (const fs::path& part : way) {
      if (!part.empty() && !enter(part)) return false;
    }
    return true;
  }

  bool enter(const fs::path& part) {
    const fs::path next_path = path / part;
    Descriptor next = open_at(place.get(), part.c_str(), O_PATH);
    if (!next && errno == ENOENT) {
      if (!create) return false;
      if (mkdirat(place.get(), part.c_str(), kPrivateFolderMode) != 0 && errno != EEXIST) {
        throw_file_error("create", next_path);
      }
      next = open_at(place.get(), part.c_str(), O_PATH);
    }
    const struct stat status = status_of(next, next_path);
    if (part.is_absolute()) system_owner = status.st_uid;
    if (status.st_uid != geteuid() && status.st_uid != system_owner) {
      refuse_owner(next_path, status);
    }
    if (S_ISLNK(status.st_mode)) return follow(target_of(next, next_path));
    place = std::move(next);
    path = next_path;
    return true;
  }

  fs::path target_of(const Descriptor& link, const fs::path& link_path) {
    std::string target(PATH_MAX, '\0');
    errno = ELOOP;
    const ssize_t size =
        links_left-- > 0 ? readlinkat(link.get(), "", target.data(), PATH_MAX) : -1;
    if (size < 0) throw_file_error("enter", link_path);
    return target.substr(0, size);
  }

  bool create = false;
  Descriptor place;
  fs::path path;
  uid_t system_owner = 0;  // in a user namespace, root's files show under another id
  int links_left = kMaxLinks;
};

}  // namespace

void throw_file_error(const char* action, const std::filesystem::path& path) {
  const int error = errno;
  throw std::system_error(error, std::generic_category(), message("cannot ", action, " ", path));
}

std::shared_ptr<const PrivateFolder> PrivateFolder::open(const std::filesystem::path& path,
                                                         bool create) {
  Walk walk;
  walk.create = create;
  if (!walk.follow(path)) return nullptr;
  Descriptor opened = open_at(walk.place.get(), ".", O_RDONLY);
  if (!opened) throw_file_error("enter", walk.path);
  std::shared_ptr<const PrivateFolder> folder(new PrivateFolder(walk.path, std::move(opened)));
  folder->exists();  // for its checks
  return folder;
}

bool PrivateFolder::exists() const {
  struct stat status{};
  if (fstat(descriptor(), &status) != 0) return false;  // as on NFS, once it is removed
  if (status.st_uid != geteuid()) refuse_owner(path_, status);
  if ((status.st_mode & kWritesByOthers) != 0) {
    throw UntrustedPath(message("others can write to ", path_,
                                "; name a new folder inside it, or run chmod go-w on it"));
  }
  return status.st_nlink > 0;
}

std::vector<std::string> PrivateFolder::names() const {
  dirent** entries = nullptr;
  const int count = scandirat(descriptor(), ".", &entries, nullptr, nullptr);
  if (count < 0) throw_file_error("list", path_);
  std::vector<std::string> found;
  for (int i = 0; i < count; ++i) {
    const std::string_view name = entries[i]->d_name;
    if (name != "." && name != "..") found.emplace_back(name);
    std::free(entries[i]);
  }
  std::free(static_cast<void*>(entries));
  return found;
}

std::optional<struct stat> PrivateFolder::file_status(const std::string& name) const {
  struct stat status{};
  const bool found = fstatat(descriptor(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0;
  return found && S_ISREG(status.st_mode) ? std::optional(status) : std::nullopt;
}

Descriptor PrivateFolder::open_file(const std::string& name, unsigned flags) const {
  const fs::path path = path_ / name;
  Descriptor file = open_at(descriptor(), name.c_str(), flags);
  if (!file && errno == ENOENT && (flags & O_CREAT) == 0) return file;
  const struct stat status = status_of(file, path);
  if (status.st_uid != geteuid()) refuse_owner(path, status);
  if ((status.st_mode & kAnyAccessByOthers) != 0 && fchmod(file.get(), kPrivateFileMode) != 0) {
    throw_file_error("restrict", path);
  }
  return file;
}

void PrivateFolder::close_to_others() const {
  const mode_t mode = status_of(folder_, path_).st_mode;
  if ((mode & kAnyAccessByOthers) != 0 && fchmod(descriptor(), mode & ~kAnyAccessByOthers) != 0) {
    throw_file_error("restrict", path_);
  }
}

}  // namespace trtstack
