// Folders and files whose contents nobody but this user, and the system's owner, can change.
#pragma once

#include <filesystem>
#include <stdexcept>

#include "kv_cache/tiers/descriptor.h"

namespace trtstack {

class UntrustedPath : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A std::system_error, from errno.
[[noreturn]] void throw_file_error(const char* action, const std::filesystem::path& path);

// Whether the folder, an absolute path, exists. Throws UntrustedPath if another user owns it, can
// write to it, or can put another in its place through a parent or a link.
bool find_private_folder(const std::filesystem::path& folder);
// The same checks. What is missing is made with mode 0700.
void make_private_folder(const std::filesystem::path& folder);

// Opens a file of this user, and leaves it with mode 0600. False if there is none, without O_CREAT.
Descriptor open_private_file(const std::filesystem::path& path, unsigned flags);

}  // namespace trtstack
