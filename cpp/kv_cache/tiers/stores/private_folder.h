// A folder whose contents nobody but this user, and the system's owner, can change. It is held open
// and its files are named relative to it, so nothing that happens to a parent leads elsewhere.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "kv_cache/tiers/stores/descriptor.h"

namespace trtstack {

class UntrustedPath : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A std::system_error, from errno.
[[noreturn]] void throw_file_error(const char* action, const std::filesystem::path& path);

class PrivateFolder {
 public:
  // `path` is absolute. With `create`, what is missing is made with mode 0700; without, the result
  // is null. Throws UntrustedPath as exists() does, or if another user owns a parent or a link.
  static std::shared_ptr<const PrivateFolder> open(const std::filesystem::path& path, bool create);

  // False once it has been removed. Throws UntrustedPath if another user owns it or can write it.
  bool exists() const;

  int descriptor() const { return folder_.get(); }
  const std::filesystem::path& path() const { return path_; }  // for messages

  std::vector<std::string> names() const;
  // Unset unless it is a regular file.
  std::optional<struct stat> file_status(const std::string& name) const;
  // Opens a file of this user, and leaves it with mode 0600. False if there is none, without
  // O_CREAT.
  Descriptor open_file(const std::string& name, unsigned flags) const;
  // Leaves it with mode 0700.
  void close_to_others() const;

 private:
  PrivateFolder(std::filesystem::path path, Descriptor folder)
      : path_(std::move(path)), folder_(std::move(folder)) {}

  std::filesystem::path path_;
  Descriptor folder_;
};

}  // namespace trtstack
