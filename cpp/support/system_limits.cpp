#include "support/system_limits.h"

#include <sched.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>
#include <optional>
#include <sstream>
#include <thread>
#include <vector>

namespace trtstack {
namespace {

namespace fs = std::filesystem;

// Unset where the file is missing or says that there is no limit ("max" or -1).
std::optional<std::int64_t> read_number(const fs::path& file, int index = 0) {
  std::ifstream stream(file);
  std::int64_t number = -1;
  for (int i = 0; i <= index; ++i) stream >> number;
  return stream && number >= 0 ? std::optional(number) : std::nullopt;
}

// From a file of "key number" lines.
std::optional<std::int64_t> read_field(const fs::path& file, std::string_view key) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    std::istringstream words(line);
    std::string word;
    std::int64_t number = 0;
    if (words >> word >> number && word == key) return number;
  }
  return std::nullopt;
}

// The folders of this process's cgroup and of its ancestors, whose limits all apply, in both
// versions of the hierarchy. In a container only the top one may exist.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream stream(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(stream, id, ':') &&
                                          std::getline(stream, controllers, ':') &&
                                          std::getline(stream, path);) {
    fs::path folder = root / "sys/fs/cgroup";
    if (!controllers.empty()) {
      if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
      folder /= controller;
    }
    folders.push_back(folder);
    for (const fs::path& part : fs::path(path).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

std::int64_t cores_in_affinity_mask() {
#ifdef __linux__
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) return CPU_COUNT(&mask);
#endif
  return std::thread::hardware_concurrency();
}

}  // namespace

int usable_cores(const fs::path& root) {
  std::int64_t cores = cores_in_affinity_mask();
  const auto limit = [&](std::optional<std::int64_t> quota, std::optional<std::int64_t> period) {
    if (quota && period > 0) cores = std::min(cores, (*quota + *period - 1) / *period);
  };
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    limit(read_number(folder / "cpu.max"), read_number(folder / "cpu.max", 1));
    limit(read_number(folder / "cpu.cfs_quota_us"), read_number(folder / "cpu.cfs_period_us"));
  }
  return static_cast<int>(std::max<std::int64_t>(cores, 1));
}

std::size_t system_available_memory(const fs::path& root) {
  const auto kibibytes = read_field(root / "proc/meminfo", "MemAvailable:");
  return kibibytes ? *kibibytes * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

std::size_t available_memory(const fs::path& root) {
  auto bytes = static_cast<std::int64_t>(system_available_memory(root));
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    // Cached files can be dropped, so only anonymous memory counts as used.
    const auto limit = [&](const char* file, const char* used_field) {
      if (const auto most = read_number(folder / file)) {
        bytes = std::min(bytes, *most - read_field(folder / "memory.stat", used_field).value_or(0));
      }
    };
    limit("memory.max", "anon");
    limit("memory.limit_in_bytes", "total_rss");
  }
  return static_cast<std::size_t>(std::max<std::int64_t>(bytes, 0));
}

std::string describe_platform() {
  utsname system{};
  uname(&system);
  std::array<char, 64> library{};  // stays empty with another C library
  confstr(_CS_GNU_LIBC_VERSION, library.data(), library.size());
  return std::string(system.machine) + ", " + library.data();
}

}  // namespace trtstack
