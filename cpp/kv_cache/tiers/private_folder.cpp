#include "kv_cache/tiers/private_folder.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <system_error>

#include "runtime/message.h"

namespace trtstack {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kPrivateFolderMode = 0700;
constexpr mode_t kPrivateFileMode = 0600;
constexpr mode_t kGroupWrites = 0020;
constexpr mode_t kOthersWrite = 0002;
constexpr mode_t kAnyAccessByOthers = 0077;
constexpr int kMaxLinks = 40;  // Linux's own limit

[[noreturn]] void refuse_owner(const fs::path& path, const struct stat& status) {
  throw UntrustedPath(message(path, " belongs to another user (uid ", status.st_uid, ")"));
}

[[noreturn]] void refuse_writers(const fs::path& path) {
  throw UntrustedPath(
      message("others can write to ", path, "; run chmod go-w on it, or choose another folder"));
}

// In a sticky folder, others cannot rename what is ours. A group with the user's number is the
// user's alone, and with a umask of 002 it can write to all of the user's folders.
bool others_can_rename_in(const struct stat& folder) {
  const bool is_own_group = folder.st_gid == getegid() && folder.st_gid == geteuid();
  const mode_t others = is_own_group ? kOthersWrite : kOthersWrite | kGroupWrites;
  return (folder.st_mode & others) != 0 && (folder.st_mode & S_ISVTX) == 0;
}

// Goes from the root down, so that what has passed cannot change while the rest is checked.
bool check_way_to(const fs::path& folder, bool create, int links_left) {
  fs::path path;
  uid_t system_owner = 0;  // in a user namespace, root's files show under another id
  for (const fs::path& part : folder) {
    path /= part;
    struct stat status{};
    while (lstat(path.c_str(), &status) != 0) {
      if (errno != ENOENT) throw_file_error("find", path);
      if (!create) return false;
      if (mkdir(path.c_str(), kPrivateFolderMode) != 0 && errno != EEXIST) {
        throw_file_error("create", path);
      }
    }
    if (path == path.root_path()) system_owner = status.st_uid;
    if (status.st_uid != geteuid() && status.st_uid != system_owner) refuse_owner(path, status);
    if (S_ISLNK(status.st_mode) && links_left > 0) {
      const fs::path target = path.parent_path() / fs::read_symlink(path);
      if (!check_way_to(target, create, links_left - 1)) return false;
    } else if (!S_ISDIR(status.st_mode)) {
      errno = S_ISLNK(status.st_mode) ? ELOOP : ENOTDIR;
      throw_file_error("enter", path);
    } else if (others_can_rename_in(status)) {
      refuse_writers(path);
    }
  }
  return true;
}

bool check_folder(const fs::path& folder, bool create) {
  struct stat status{};
  if (!check_way_to(folder, create, kMaxLinks) || stat(folder.c_str(), &status) != 0) return false;
  if (status.st_uid != geteuid()) refuse_owner(folder, status);
  if ((status.st_mode & (kGroupWrites | kOthersWrite)) != 0) refuse_writers(folder);
  return true;
}

}  // namespace

void throw_file_error(const char* action, const std::filesystem::path& path) {
  const int error = errno;
  throw std::system_error(error, std::generic_category(), message("cannot ", action, " ", path));
}

bool find_private_folder(const std::filesystem::path& folder) {
  return check_folder(folder, /*create=*/false);
}

void make_private_folder(const std::filesystem::path& folder) {
  if (!check_folder(folder, /*create=*/true)) throw_file_error("create", folder);
}

Descriptor open_private_file(const std::filesystem::path& path, unsigned flags) {
  flags |= O_NOFOLLOW | O_CLOEXEC;
  Descriptor file(open(path.c_str(), static_cast<int>(flags), kPrivateFileMode));
  if (!file && errno == ENOENT && (flags & O_CREAT) == 0) return file;
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) throw_file_error("open", path);
  if (status.st_uid != geteuid()) refuse_owner(path, status);
  if ((status.st_mode & kAnyAccessByOthers) != 0 && fchmod(file.get(), kPrivateFileMode) != 0) {
    throw_file_error("restrict", path);
  }
  return file;
}

}  // namespace trtstack
