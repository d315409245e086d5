#pragma once

#include <atomic>
#include <span>
#include <string>
#include <string_view>

#include "triton/api.h"

namespace trtstack::triton {

// One of Triton's requests, which is held until its last response. So Triton's statistics are the
// request's own, and a model that is unloaded or replaced stays until it has answered.
class Call {
 public:
  // `held` counts the instance's calls. `model` describes the model to the worker.
  Call(api::Instance* instance, std::atomic<int>& held, api::Request* request, std::string model);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  const std::string& id() const { return id_; }
  bool has_ended() const { return has_ended_; }

  // The request, for the worker. Throws if it cannot be served.
  std::string frame();
  // True once, when the client has gone.
  bool notice_cancellation();
  // `tensors` holds each one's name, type, shape and bytes.
  void respond(std::span<const std::string_view> tensors, bool is_last);
  void fail(api::Code code, const std::string& reason);

 private:
  api::Response* new_response();
  void end(api::Response* response, api::Error* error = nullptr);  // frees the error

  api::Instance* instance_;
  std::atomic<int>& held_;
  api::Request* request_;
  std::string model_;
  std::string id_;
  uint64_t start_ns_;
  uint64_t rows_ = 1;
  bool is_cancelled_ = false;
  bool has_ended_ = false;
};

}  // namespace trtstack::triton
