#include "support/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <optional>
#include <stdexcept>
#include <system_error>

#include "support/bus_error_guard.h"

namespace trtstack {
namespace {

[[noreturn]] void throw_system_error() {
  throw std::runtime_error(std::generic_category().message(errno));
}

FileVersion version_of(const struct stat& status) {
  const auto nanoseconds = [](const timespec& time) {  // wraps, for a date centuries away
    return static_cast<std::int64_t>(time.tv_sec * std::uint64_t{1'000'000'000} + time.tv_nsec);
  };
  return {status.st_dev,
          status.st_ino,
          status.st_nlink,
          status.st_size,
          nanoseconds(status.st_mtim),
          nanoseconds(status.st_ctim)};
}

}  // namespace

struct MappedFile::Mapping {
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    guard.reset();
    if (!pages.empty()) munmap(pages.data(), pages.size());
    if (descriptor >= 0) close(descriptor);
  }

  int descriptor = -1;
  std::span<std::byte> pages;
  std::optional<BusErrorGuard> guard;
};

MappedFile::MappedFile(const std::filesystem::path& path) : mapping_(std::make_shared<Mapping>()) {
  // Non-blocking, so that opening a named pipe returns and can be refused.
  const int file = mapping_->descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat status{};
  if (file < 0 || fstat(file, &status) != 0) throw_system_error();
  if (!S_ISREG(status.st_mode)) throw std::runtime_error("it is not a regular file");
  opened_ = version_of(status);
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size == 0) return;
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  if (data == MAP_FAILED) throw_system_error();
  bytes_ = mapping_->pages = {static_cast<std::byte*>(data), size};
  mapping_->guard.emplace(mapping_->pages);
}

FileVersion MappedFile::version() const {
  struct stat status{};
  return fstat(mapping_->descriptor, &status) == 0 ? version_of(status) : FileVersion();
}

bool MappedFile::has_become_zeros() const {
  const std::optional<BusErrorGuard>& guard = mapping_->guard;
  return guard && guard->was_hit();
}

void release_mapped_pages(std::span<const std::byte> part) {
  const std::size_t into_page = reinterpret_cast<std::uintptr_t>(part.data()) % getpagesize();
  madvise(const_cast<std::byte*>(part.data()) - into_page, into_page + part.size(), MADV_DONTNEED);
}

}  // namespace trtstack
