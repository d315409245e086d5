#include "support/cache_folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

namespace trtstack {
namespace {

std::filesystem::path cache_root() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::filesystem::path(value != nullptr ? value : "");
  };
  std::filesystem::path folder = variable("TRTSTACK_CACHE");
  if (folder.empty()) {
    const std::filesystem::path caches = variable("XDG_CACHE_HOME");
    folder = (caches.empty() ? "~/.cache" : caches) / "trtstack";
  }
  if (*folder.begin() != "~") return folder;
  const std::filesystem::path home = variable("HOME");
  return home.empty() ? home : home / folder.lexically_relative("~");
}

bool make_trusted_folder(const std::filesystem::path& folder) {
  mkdir(folder.c_str(), S_IRWXU);
  struct stat found{};
  if (stat(folder.c_str(), &found) != 0 || !S_ISDIR(found.st_mode)) return false;
  const uid_t user = geteuid();
  // Many systems give each user a group of the same number, and a umask that lets it write.
  const bool is_own_group = user != 0 && found.st_gid == user && getegid() == user;
  const mode_t others_write = is_own_group ? 0002U : 0022U;
  return (found.st_uid == user || found.st_uid == 0) && (found.st_mode & others_write) == 0;
}

}  // namespace

std::filesystem::path open_cache_folder(std::string_view part) {
  std::filesystem::path root = cache_root();
  if (!root.has_filename()) root = root.parent_path();
  std::error_code shown_by_stat;
  std::filesystem::create_directories(root.parent_path(), shown_by_stat);
  return make_trusted_folder(root) && make_trusted_folder(root / part) ? root / part : "";
}

bool write_cache_file(const std::filesystem::path& path, std::string_view content) {
  std::string draft = path.string() + ".XXXXXX";
  const int file = mkstemp(draft.data());
  if (file < 0) return false;
  const bool is_whole = write(file, content.data(), content.size()) == std::ssize(content);
  if (close(file) == 0 && is_whole && std::rename(draft.c_str(), path.c_str()) == 0) return true;
  unlink(draft.c_str());
  return false;
}

}  // namespace trtstack
