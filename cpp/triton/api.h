// The part of Triton's C API that the backend uses. Triton's own headers are in no package.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace trtstack::triton {

namespace api {

struct Error;
struct Input;
struct Instance;
struct Message;
struct Metric;
struct MetricFamily;
struct Model;
struct Output;
struct Parameter;
struct Request;
struct Response;
struct Server;

enum class Code { kInternal = 1, kInvalid = 3, kUnavailable = 4, kUnsupported = 5, kCancelled = 7 };
enum class Level { kInfo, kWarning, kError };
enum class Memory { kCpu, kPinned, kGpu };
enum class DataType {};
constexpr int kStringParameter = 0;
constexpr int kGauge = 1;
constexpr uint32_t kFinalResponse = 1;
constexpr uint32_t kReleaseAll = 1;

extern "C" {
Error* TRITONSERVER_ErrorNew(Code, const char* message);
const char* TRITONSERVER_ErrorMessage(Error*);
void TRITONSERVER_ErrorDelete(Error*);
Error* TRITONSERVER_LogMessage(Level, const char* file, int line, const char* message);
Error* TRITONSERVER_MessageSerializeToJson(Message*, const char** text, size_t* size);
Error* TRITONSERVER_MessageDelete(Message*);
DataType TRITONSERVER_StringToDataType(const char* name);
Parameter* TRITONSERVER_ParameterNew(const char* name, int type, const void* value);
void TRITONSERVER_ParameterDelete(Parameter*);
Error* TRITONSERVER_MetricFamilyNew(MetricFamily**, int kind, const char* name, const char* help);
Error* TRITONSERVER_MetricNew(Metric**, MetricFamily*, Parameter** labels, uint64_t count);
Error* TRITONSERVER_MetricSet(Metric*, double value);
Error* TRITONSERVER_MetricDelete(Metric*);
Error* TRITONSERVER_ServerIsLive(Server*, bool* is_live);
Error* TRITONSERVER_ServerLoadModel(Server*, const char* name);
Error* TRITONSERVER_ServerUnloadModel(Server*, const char* name);

Error* TRITONBACKEND_ModelName(Model*, const char** name);
Error* TRITONBACKEND_ModelVersion(Model*, uint64_t* version);
Error* TRITONBACKEND_ModelRepository(Model*, int* kind, const char** folder);
Error* TRITONBACKEND_ModelConfig(Model*, uint32_t format, Message**);
Error* TRITONBACKEND_ModelServer(Model*, Server**);
Error* TRITONBACKEND_ModelState(Model*, void** state);
Error* TRITONBACKEND_ModelSetState(Model*, void* state);
Error* TRITONBACKEND_ModelInstanceModel(Instance*, Model**);
Error* TRITONBACKEND_ModelInstanceState(Instance*, void** state);
Error* TRITONBACKEND_ModelInstanceSetState(Instance*, void* state);
Error* TRITONBACKEND_ModelInstanceReportStatistics(Instance*, Request*, bool succeeded,
                                                   uint64_t start, uint64_t compute_start,
                                                   uint64_t compute_end, uint64_t end);
Error* TRITONBACKEND_ModelInstanceReportBatchStatistics(Instance*, uint64_t rows, uint64_t start,
                                                        uint64_t compute_start,
                                                        uint64_t compute_end, uint64_t end);
Error* TRITONBACKEND_RequestId(Request*, const char** id);
Error* TRITONBACKEND_RequestIsCancelled(Request*, bool* is_cancelled);
Error* TRITONBACKEND_RequestInputCount(Request*, uint32_t* count);
Error* TRITONBACKEND_RequestInputByIndex(Request*, uint32_t index, Input**);
Error* TRITONBACKEND_RequestOutputCount(Request*, uint32_t* count);
Error* TRITONBACKEND_RequestOutputName(Request*, uint32_t index, const char** name);
Error* TRITONBACKEND_RequestRelease(Request*, uint32_t flags);
Error* TRITONBACKEND_InputProperties(Input*, const char** name, DataType*, const int64_t** shape,
                                     uint32_t* rank, uint64_t* size, uint32_t* num_buffers);
Error* TRITONBACKEND_InputBuffer(Input*, uint32_t index, const void** data, uint64_t* size, Memory*,
                                 int64_t* device);
Error* TRITONBACKEND_ResponseNew(Response**, Request*);
Error* TRITONBACKEND_ResponseOutput(Response*, Output**, const char* name, DataType,
                                    const int64_t* shape, uint32_t rank);
Error* TRITONBACKEND_OutputBuffer(Output*, void** data, uint64_t size, Memory*, int64_t* device);
Error* TRITONBACKEND_ResponseSend(Response*, uint32_t flags, Error*);
}

}  // namespace api

// Frees `error`, and returns its message. That is empty for no error.
inline std::string take(api::Error* error) {
  if (error == nullptr) return {};
  std::string message = api::TRITONSERVER_ErrorMessage(error);
  api::TRITONSERVER_ErrorDelete(error);
  return message;
}

inline void check(api::Error* error) {
  if (error != nullptr) throw std::runtime_error(take(error));
}

inline void log(api::Level level, const std::string& message) {
  take(api::TRITONSERVER_LogMessage(level, "trtstack", 0, message.c_str()));
}

}  // namespace trtstack::triton
