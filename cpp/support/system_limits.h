// How much of the machine this process may use.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

namespace trtstack {

// `root` is where /proc and /sys are found.

// The cores in the affinity mask, or the cgroup's CPU quota rounded up if that is less.
int usable_cores(const std::filesystem::path& root = "/");

// Bytes that the whole system could hand out without swapping: free pages, and cached files.
std::size_t system_available_memory(const std::filesystem::path& root = "/");

// The same, or what the cgroup's limit leaves if that is less.
std::size_t available_memory(const std::filesystem::path& root = "/");

// The architecture and the C library, such as "x86_64, glibc 2.36".
std::string describe_platform();

}  // namespace trtstack
