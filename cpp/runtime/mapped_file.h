#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

namespace trtstack {

// A whole file, mapped read-only. Its bytes stay valid if the file is renamed or removed.
class MappedFile {
 public:
  // Throws std::runtime_error with the system's reason.
  explicit MappedFile(const std::filesystem::path& path);

  std::span<const std::byte> bytes() const { return {data_.get(), data_.get_deleter().size}; }

 private:
  struct Unmap {
    std::size_t size;
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Unmap> data_{nullptr, Unmap{0}};
};

// Takes part of a MappedFile, and of nothing else, out of this process's resident memory. It is
// read from the file again when it is next used.
void release_mapped_pages(std::span<const std::byte> part);

}  // namespace trtstack
