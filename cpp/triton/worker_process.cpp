#include "triton/worker_process.h"

#include <poll.h>
#include <spawn.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <system_error>
#include <thread>
#include <utility>

namespace trtstack::triton {
namespace {

// A signal to Triton's whole group must leave the worker to finish its requests. Triton's own
// sockets are inherited, and would stay open.
constexpr const char* kProgram =
    "import os, signal; os.closerange(3, 1 << 30); "
    "[signal.signal(s, signal.SIG_IGN) for s in (signal.SIGINT, signal.SIGTERM)]; "
    "from trtstack.triton.worker import main; main()";

}  // namespace

WorkerProcess::WorkerProcess(const std::vector<std::string>& arguments) {
  const char* chosen = std::getenv("TRTSTACK_PYTHON");
  const std::string python = chosen != nullptr && *chosen != 0 ? chosen : "python3";
  std::vector<const char*> argv{python.c_str(), "-P", "-c", kProgram};
  for (const std::string& argument : arguments) argv.push_back(argument.c_str());
  argv.push_back(nullptr);

  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot make a socket");
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  const int error =
      posix_spawnp(&pid_, argv[0], &actions, nullptr, const_cast<char**>(argv.data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  socket_ = ends[0];
  if (error != 0) {
    close(socket_);
    throw std::system_error(error, std::generic_category(), "cannot run " + python);
  }
}

void WorkerProcess::send(std::string frame) {
  append_size(outbox_.emplace_back(), frame.size());
  outbox_.push_back(std::move(frame));
}

bool WorkerProcess::exchange(int wake, std::chrono::milliseconds timeout,
                             const std::function<void(const Parts&)>& receive) {
  flush();
  const short events = outbox_.empty() ? POLLIN : POLLIN | POLLOUT;
  std::array watched{pollfd{socket_, events, 0}, pollfd{wake, POLLIN, 0}};
  poll(watched.data(), watched.size(), static_cast<int>(timeout.count()));
  if (eventfd_t count = 0; watched[1].revents != 0) eventfd_read(wake, &count);

  std::array<char, 65536> chunk;
  const ssize_t size = recv(socket_, chunk.data(), chunk.size(), MSG_DONTWAIT);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  if (size <= 0) throw std::runtime_error(end(std::chrono::seconds(1)));
  std::string_view unread = inbox_.append(chunk.data(), size);
  while (const auto frame = take_part(unread)) receive(parts_of(*frame));
  if (unread.size() < inbox_.size()) std::string(unread).swap(inbox_);  // frees a large frame
  return true;
}

// A write that fails is left for the next read to notice.
void WorkerProcess::flush() {
  while (!outbox_.empty()) {
    const std::string_view rest = std::string_view(outbox_.front()).substr(written_);
    const ssize_t size = ::send(socket_, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (size < 0) return;
    written_ += size;
    if (written_ == outbox_.front().size()) {
      outbox_.pop_front();
      written_ = 0;
    }
  }
}

std::string WorkerProcess::end(std::chrono::milliseconds grace) {
  if (socket_ < 0) return {};
  close(std::exchange(socket_, -1));
  const auto deadline = std::chrono::steady_clock::now() + grace;
  int status = 0;
  while (waitpid(pid_, &status, WNOHANG) == 0) {
    if (std::chrono::steady_clock::now() >= deadline) kill(pid_, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return WIFSIGNALED(status)
             ? "its process was killed by signal " + std::to_string(WTERMSIG(status))
             : "its process exited with status " + std::to_string(WEXITSTATUS(status));
}

}  // namespace trtstack::triton
