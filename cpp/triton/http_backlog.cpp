#include "triton/http_backlog.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <vector>

namespace trtstack::triton {
namespace {

constexpr int kResponsesPerCheck = 16;  // a socket counts as writable while three quarters are free
constexpr int kMostWaitMs = 10'000;
constexpr std::chrono::seconds kSearchPeriod(2);  // the HTTP server starts after the models

// The non-blocking socket pairs within this process. They are only ever polled.
std::vector<int> find_notice_sockets() {
  std::vector<int> found;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int fd = std::stoi(entry.path().filename());
    ucred peer{};
    socklen_t size = sizeof peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.pid == getpid() &&
        (static_cast<unsigned>(fcntl(fd, F_GETFL)) & unsigned{O_NONBLOCK}) != 0) {
      found.push_back(fd);
    }
  }
  return found;
}

}  // namespace

void await_http_backlog() {
  thread_local unsigned count = 0;
  thread_local std::vector<int> sockets;
  thread_local std::chrono::steady_clock::time_point next_search;
  if (++count % kResponsesPerCheck != 0) return;
  if (const auto now = std::chrono::steady_clock::now(); now >= next_search) {
    sockets = find_notice_sockets();
    next_search = now + kSearchPeriod;
  }
  for (const int fd : sockets) {
    pollfd watched{fd, POLLOUT, 0};
    poll(&watched, 1, kMostWaitMs);
  }
}

}  // namespace trtstack::triton
