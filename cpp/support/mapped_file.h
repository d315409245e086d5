#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

namespace trtstack {

// What the system says of a file. Any write changes `changed_ns`, which no program can set back.
struct FileVersion {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  std::uint64_t links = 0;
  std::int64_t size = 0;
  std::int64_t modified_ns = 0;
  std::int64_t changed_ns = 0;

  bool operator==(const FileVersion&) const = default;
};

// A whole file, mapped read-only. Its bytes stay valid if the file is renamed or removed. They
// follow whatever is written over it, and become zeros if it is cut short or cannot be read.
class MappedFile {
 public:
  // Throws std::runtime_error with the system's reason.
  explicit MappedFile(const std::filesystem::path& path);

  std::span<const std::byte> bytes() const { return bytes_; }
  const FileVersion& version_when_opened() const { return opened_; }
  FileVersion version() const;  // all zeros once the file is out of reach
  bool has_become_zeros() const;

 private:
  struct Mapping;
  std::shared_ptr<Mapping> mapping_;
  std::span<const std::byte> bytes_;
  FileVersion opened_;
};

// Takes part of a MappedFile, and of nothing else, out of this process's resident memory. It is
// read from the file again when it is next used.
void release_mapped_pages(std::span<const std::byte> part);

}  // namespace trtstack
