// trtstack._executor. Plain data crosses this boundary; the classes that users see are written in
// Python, in trtstack.executor.
#include <pybind11/native_enum.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "backends/cpu/cpu_device.h"
#include "backends/gpu_backend.h"
#include "bindings/forecast.h"
#include "bindings/from_python.h"
#include "bindings/kv_events.h"
#include "bindings/profiler.h"
#include "bindings/python_store.h"
#include "bindings/self_test.h"
#include "bindings/to_python.h"
#include "bindings/tracer.h"
#include "bindings/trials.h"
#include "runtime/engine/notices.h"
#include "trtstack/executor.h"
#include "trtstack/pooler.h"

namespace trtstack::bindings {
namespace {

using std::chrono::milliseconds;

// Like py::gil_scoped_release, but safe in a daemon thread. An exiting interpreter unwinds any
// thread that asks for the GIL, and unwinding out of a destructor aborts the process. This parks
// the thread instead, as Python itself does from 3.14 on.
class GilRelease {
 public:
  GilRelease() : thread_(PyEval_SaveThread()) {}
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  ~GilRelease() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      while (true) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }

 private:
  PyThreadState* thread_;
};

template <typename Work>
auto without_gil(Work work) {
  const GilRelease release;
  return work();
}

// A forked child has none of the threads that the destructor would wait for.
struct DeleteUnlessForked {
  pid_t owner = getpid();
  void operator()(const auto* executor) const {
    if (getpid() == owner) without_gil([&] { delete executor; });  // its tiers may need the GIL
  }
};
using ExecutorHolder = std::unique_ptr<Executor, DeleteUnlessForked>;

ExecutorHolder open_executor(const std::string& engine_dir, const py::dict& fields) {
  const ExecutorConfig config = strictly(to_executor_config, fields);
  return without_gil([&] { return ExecutorHolder(new Executor(engine_dir, config)); });
}

std::vector<RequestId> enqueue_requests(Executor& executor, const std::vector<py::dict>& fields) {
  std::vector<Request> requests;
  requests.reserve(fields.size());
  for (const py::dict& request : fields) requests.push_back(strictly(to_request, request));
  return without_gil([&] { return executor.enqueue_requests(std::move(requests)); });
}

py::list await_responses(Executor& executor, std::optional<RequestId> id, std::int32_t timeout_ms) {
  const milliseconds timeout(timeout_ms);
  return to_python(without_gil([&] {
    return id ? executor.await_responses(*id, timeout) : executor.await_responses(timeout);
  }));
}

py::list await_kv_events(Executor& executor, std::int32_t timeout_ms) {
  const milliseconds timeout(timeout_ms);
  return to_python(without_gil([&] { return executor.get_latest_kv_cache_events(timeout); }));
}

bool shutdown(Executor& executor, std::int32_t timeout_ms) {
  return without_gil([&] { return executor.shutdown(milliseconds(timeout_ms)); });
}

template <auto kGetLatest>
py::list latest_stats(Executor& executor) {
  py::list list;
  for (const auto& stats : (executor.*kGetLatest)()) list.append(to_python(stats));
  return list;
}

py::dict cpu_info() {
  const auto description = cpu::describe();
  return py::dict("kernels"_a = description.kernels, "threads"_a = description.threads);
}

void bind_enums(py::module_& module) {
  py::native_enum<FinishReason>(module, "FinishReason", "enum.Enum")
      .value("NOT_FINISHED", FinishReason::kNotFinished)
      .value("END_ID", FinishReason::kEndId)
      .value("STOP_WORDS", FinishReason::kStopWords)
      .value("LENGTH", FinishReason::kLength)
      .value("TIMED_OUT", FinishReason::kTimedOut)
      .value("CANCELLED", FinishReason::kCancelled)
      .finalize();
  py::native_enum<CapacitySchedulerPolicy>(module, "CapacitySchedulerPolicy", "enum.Enum")
      .value("GUARANTEED_NO_EVICT", CapacitySchedulerPolicy::kGuaranteedNoEvict)
      .value("MAX_UTILIZATION", CapacitySchedulerPolicy::kMaxUtilization)
      .value("STATIC_BATCH", CapacitySchedulerPolicy::kStaticBatch)
      .finalize();
  py::native_enum<ContextChunkingPolicy>(module, "ContextChunkingPolicy", "enum.Enum")
      .value("FIRST_COME_FIRST_SERVED", ContextChunkingPolicy::kFirstComeFirstServed)
      .value("EQUAL_PROGRESS", ContextChunkingPolicy::kEqualProgress)
      .finalize();
  py::native_enum<ErrorKind>(module, "ErrorKind", "enum.Enum")
      .value("REFUSED", ErrorKind::kRefused)
      .value("FAILED", ErrorKind::kFailed)
      .finalize();
  py::native_enum<GuideType>(module, "GuideType", "enum.Enum")
      .value("JSON", GuideType::kJson)
      .value("JSON_SCHEMA", GuideType::kJsonSchema)
      .value("REGEX", GuideType::kRegex)
      .value("LARK_GRAMMAR", GuideType::kLarkGrammar)
      .finalize();
  py::native_enum<KvTransfer>(module, "KvTransfer", "enum.Enum")
      .value("LOCAL", KvTransfer::kLocal)
      .value("SEND", KvTransfer::kSend)
      .value("RECEIVE", KvTransfer::kReceive)
      .finalize();
  py::native_enum<RequestStage>(module, "RequestStage", "enum.Enum")
      .value("QUEUED", RequestStage::kQueued)
      .value("CONTEXT_IN_PROGRESS", RequestStage::kContextInProgress)
      .value("GENERATION_IN_PROGRESS", RequestStage::kGenerationInProgress)
      .value("GENERATION_COMPLETE", RequestStage::kGenerationComplete)
      .finalize();
}

// Every wait is bounded: the caller repeats short ones, so that Python can handle Ctrl-C.
void bind_executor(py::module_& module) {
  py::class_<SharedValues>(module, "SharedValues").def("__call__", [](const SharedValues& values) {
    return values.convert();
  });
  py::class_<Executor, ExecutorHolder>(module, "Executor")
      .def(py::init(&open_executor), "engine_dir"_a, "config"_a)
      .def("enqueue_requests", &enqueue_requests, "requests"_a)
      .def("await_responses", &await_responses, "id"_a, "timeout_ms"_a)
      .def("get_num_responses_ready", &Executor::get_num_responses_ready, "id"_a)
      .def("cancel_request", &Executor::cancel_request, "id"_a)
      .def("cancel_sequence", &Executor::cancel_sequence, "id"_a, "sequence_index"_a)
      .def("cancel_all_requests", &Executor::cancel_all_requests)
      .def("get_latest_iteration_stats", &latest_stats<&Executor::get_latest_iteration_stats>)
      .def("get_latest_request_stats", &latest_stats<&Executor::get_latest_request_stats>)
      .def("initial_stats",
           [](const Executor& executor) { return to_python(executor.initial_stats()); })
      .def("await_kv_events", &await_kv_events, "timeout_ms"_a)
      .def("iteration_age",
           [](const Executor& executor) { return executor.iteration_age().count(); })
      .def("limits", [](const Executor& executor) { return to_python(executor.limits()); })
      .def("can_enqueue_requests", &Executor::can_enqueue_requests)
      .def("failure", &Executor::failure)
      .def("shutdown", &shutdown, "timeout_ms"_a);
}

void bind_pooler(py::module_& module) {
  using Holder = std::unique_ptr<Pooler, DeleteUnlessForked>;
  using Text = std::tuple<Tokens, std::int32_t, std::optional<std::int32_t>>;
  const auto open = [](const std::string& engine_dir, const py::dict& fields) {
    const ExecutorConfig config = strictly(to_executor_config, fields);
    return without_gil([&] { return Holder(new Pooler(engine_dir, config)); });
  };
  const auto run = [](Pooler& pooler, const std::vector<Text>& given) {
    std::vector<PooledText> texts;
    texts.reserve(given.size());
    for (const auto& [tokens, pooled, second] : given) texts.push_back({tokens, pooled, second});
    const std::vector<float> rows = without_gil([&] { return pooler.run(texts); });
    return py::bytes(reinterpret_cast<const char*>(rows.data()), sizeof(float) * rows.size());
  };
  py::class_<Pooler, Holder>(module, "Pooler")
      .def(py::init(open), "engine_dir"_a, "config"_a)
      .def("limits", [](const Pooler& pooler) { return to_python(pooler.limits()); })
      .def("width", &Pooler::width)
      .def("run", run, "texts"_a)
      .def("num_steps", &Pooler::num_steps)
      .def("stop", &Pooler::stop);
}

void bind_module(py::module_& module) {
  py::register_exception<QueueFullError>(module, "QueueFullError", PyExc_RuntimeError);
  bind_stores(module);
  bind_adapters(module);
  bind_enums(module);
  bind_profiler(module);
  bind_executor(module);
  bind_pooler(module);
  bind_self_test(module);
  bind_tracer(module);
  bind_trials(module);
  bind_forecast(module);
  module.def(
      "validate_sampling_config",
      [](const py::dict& fields) { strictly(to_sampling_config, fields).validate(); }, "fields"_a);
  module.attr("MAX_GUIDE_BYTES") = kMaxGuideBytes;
  module.def(
      "engine_notices",
      [](const std::string& folder) {
        py::list notices;
        for (const std::string& text : engine_notices(open_engine(folder)))
          notices.append(py::bytes(text));
        return notices;
      },
      "folder"_a);
  module.def("cpu_info", &cpu_info);
  module.def(
      "gpu_memory",
      [](const std::string& target) {
        const std::unique_ptr<Device> device = open_gpu_device(target, {});
        return std::pair(device->free_memory(), device->default_kv_bytes());
      },
      "target"_a);
}

}  // namespace
}  // namespace trtstack::bindings

PYBIND11_MODULE(_executor, module) { trtstack::bindings::bind_module(module); }
