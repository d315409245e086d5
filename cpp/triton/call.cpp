#include "triton/call.h"

#include <algorithm>
#include <chrono>

#include "triton/frames.h"
#include "triton/http_backlog.h"

namespace trtstack::triton {
namespace {

constexpr uint64_t kMaxInputBytes = 64U << 20U;  // MAX_BYTES in limits.py, checked before the copy
constexpr const char* kNoGpuMemory = "tensors in CUDA shared memory are not supported";

uint64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::string next_call_id() {
  static std::atomic<uint64_t> count;
  return std::to_string(++count);
}

void append_data(std::string& frame, api::Input* input, uint32_t num_buffers) {
  for (uint32_t index = 0; index < num_buffers; ++index) {
    const void* data = nullptr;
    uint64_t size = 0;
    auto memory = api::Memory::kCpu;
    int64_t device = 0;
    check(api::TRITONBACKEND_InputBuffer(input, index, &data, &size, &memory, &device));
    if (memory == api::Memory::kGpu) throw std::runtime_error(kNoGpuMemory);
    frame.append(static_cast<const char*>(data), size);
  }
}

void add_output(api::Response* response, std::span<const std::string_view, 4> tensor) {
  const auto type = api::TRITONSERVER_StringToDataType(std::string(tensor[1]).c_str());
  std::vector<int64_t> shape(tensor[2].size() / sizeof(int64_t));
  std::ranges::copy(tensor[2], reinterpret_cast<char*>(shape.data()));
  api::Output* output = nullptr;
  check(api::TRITONBACKEND_ResponseOutput(response, &output, std::string(tensor[0]).c_str(), type,
                                          shape.data(), shape.size()));
  void* data = nullptr;
  auto memory = api::Memory::kCpu;
  int64_t device = 0;
  check(api::TRITONBACKEND_OutputBuffer(output, &data, tensor[3].size(), &memory, &device));
  if (memory == api::Memory::kGpu) throw std::runtime_error(kNoGpuMemory);
  std::ranges::copy(tensor[3], static_cast<char*>(data));
}

}  // namespace

Call::Call(api::Instance* instance, std::atomic<int>& held, api::Request* request,
           std::string model)
    : instance_(instance),
      held_(held),
      request_(request),
      model_(std::move(model)),
      id_(next_call_id()),
      start_ns_(now_ns()) {
  ++held_;
}

Call::~Call() {
  fail(api::Code::kInternal, "the request was dropped");
  take(api::TRITONBACKEND_RequestRelease(request_, api::kReleaseAll));
  --held_;
}

std::string Call::frame() {
  std::string frame, outputs;
  const char* name = nullptr;
  uint32_t count = 0;
  check(api::TRITONBACKEND_RequestOutputCount(request_, &count));
  for (uint32_t index = 0; index < count; ++index) {
    check(api::TRITONBACKEND_RequestOutputName(request_, index, &name));
    outputs.append(name).append(" ");
  }
  check(api::TRITONBACKEND_RequestId(request_, &name));
  for (const auto part : Parts{"request", id_, model_, name, outputs}) append_part(frame, part);

  check(api::TRITONBACKEND_RequestInputCount(request_, &count));
  for (uint64_t index = 0, total = 0; index < count; ++index) {
    api::Input* input = nullptr;
    const int64_t* shape = nullptr;
    uint32_t rank = 0, num_buffers = 0;
    uint64_t size = 0;
    check(api::TRITONBACKEND_RequestInputByIndex(request_, index, &input));
    check(api::TRITONBACKEND_InputProperties(input, &name, nullptr, &shape, &rank, &size,
                                             &num_buffers));
    total += size;
    if (total > kMaxInputBytes) {
      throw std::runtime_error("with " + std::string(name) + ", the inputs pass the limit of " +
                               std::to_string(kMaxInputBytes) + " bytes");
    }
    if (rank > 1) rows_ = std::max<int64_t>(1, shape[0]);
    append_part(frame, name);
    append_part(frame, {reinterpret_cast<const char*>(shape), rank * sizeof(int64_t)});
    append_size(frame, size);
    const size_t start = frame.size();
    append_data(frame, input, num_buffers);
    frame.resize(start + size);  // the frame stays whole, whatever the buffers held
  }
  return frame;
}

bool Call::notice_cancellation() {
  if (is_cancelled_) return false;
  take(api::TRITONBACKEND_RequestIsCancelled(request_, &is_cancelled_));
  return is_cancelled_;
}

void Call::respond(std::span<const std::string_view> tensors, bool is_last) {
  if (is_cancelled_) {
    if (is_last) fail(api::Code::kCancelled, "the request was cancelled");
    return;
  }
  api::Response* response = new_response();
  try {
    for (; tensors.size() >= 4; tensors = tensors.subspan(4)) {
      add_output(response, tensors.first<4>());
    }
  } catch (const std::exception& error) {
    end(response, api::TRITONSERVER_ErrorNew(api::Code::kInvalid, error.what()));
    return;
  }
  if (is_last) {
    end(response);
  } else {
    take(api::TRITONBACKEND_ResponseSend(response, 0, nullptr));
  }
}

void Call::fail(api::Code code, const std::string& reason) {
  if (!has_ended_) end(new_response(), api::TRITONSERVER_ErrorNew(code, reason.c_str()));
}

api::Response* Call::new_response() {
  await_http_backlog();
  api::Response* response = nullptr;
  take(api::TRITONBACKEND_ResponseNew(&response, request_));  // it has no way to fail
  return response;
}

// The statistics come first, so that a client that has its answer finds it counted.
void Call::end(api::Response* response, api::Error* error) {
  has_ended_ = true;
  const bool succeeded = error == nullptr;
  const uint64_t end_ns = now_ns();
  take(api::TRITONBACKEND_ModelInstanceReportStatistics(instance_, request_, succeeded, start_ns_,
                                                        start_ns_, end_ns, end_ns));
  if (succeeded) {
    take(api::TRITONBACKEND_ModelInstanceReportBatchStatistics(instance_, rows_, start_ns_,
                                                               start_ns_, end_ns, end_ns));
  }
  take(api::TRITONBACKEND_ResponseSend(response, api::kFinalResponse, error));
  take(error);
}

}  // namespace trtstack::triton
