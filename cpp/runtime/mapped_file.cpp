#include "runtime/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <system_error>

namespace trtstack {
namespace {

[[noreturn]] void throw_system_error() {
  throw std::runtime_error(std::generic_category().message(errno));
}

class Descriptor {
 public:
  // Non-blocking, so that opening a named pipe returns and can be refused.
  explicit Descriptor(const std::filesystem::path& path)
      : number_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (number_ < 0) throw_system_error();
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }

  int number() const { return number_; }

 private:
  int number_;
};

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const Descriptor file(path);
  struct stat status{};
  if (fstat(file.number(), &status) != 0) throw_system_error();
  if (!S_ISREG(status.st_mode)) throw std::runtime_error("it is not a regular file");
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size == 0) return;
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (data == MAP_FAILED) throw_system_error();
  data_ = {static_cast<std::byte*>(data), Unmap{size}};
}

void MappedFile::Unmap::operator()(std::byte* data) const { munmap(data, size); }

void release_mapped_pages(std::span<const std::byte> part) {
  const std::size_t into_page = reinterpret_cast<std::uintptr_t>(part.data()) % getpagesize();
  madvise(const_cast<std::byte*>(part.data()) - into_page, into_page + part.size(), MADV_DONTNEED);
}

}  // namespace trtstack
