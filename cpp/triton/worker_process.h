#pragma once

#include <sys/types.h>

#include <chrono>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "triton/frames.h"

namespace trtstack::triton {

// The Python process that runs an engine, and the socket to it. Only `exchange` and `end` wait.
class WorkerProcess {
 public:
  explicit WorkerProcess(const std::vector<std::string>& arguments);
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;
  ~WorkerProcess() { end({}); }

  pid_t pid() const { return pid_; }
  void send(std::string frame);
  // Writes and reads what it can, after waiting for the socket, the eventfd `wake` or the timeout.
  // Returns whether the worker wrote anything, and throws if it has ended.
  bool exchange(int wake, std::chrono::milliseconds timeout,
                const std::function<void(const Parts&)>& receive);
  // Closes the socket, which tells the worker to exit, and kills it after `grace`. Says how it
  // ended.
  std::string end(std::chrono::milliseconds grace);

 private:
  void flush();

  pid_t pid_ = 0;
  int socket_ = -1;
  std::deque<std::string> outbox_;
  size_t written_ = 0;  // of the outbox's first
  std::string inbox_;
};

}  // namespace trtstack::triton
