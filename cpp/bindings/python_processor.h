// A logits processor that is Python's. The executor's thread takes the GIL for each call, as the
// tiers' threads do for a store. It keeps no thread state between calls: freeing that would take
// the GIL after shutdown has returned, when the interpreter may be exiting.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "bindings/python_store.h"
#include "bindings/to_python.h"
#include "trtstack/logits_processor.h"

namespace trtstack::bindings {

// Calls `call` with a list of (request id, logits, tokens, client id). It returns None, or why it
// failed, in UTF-8. See trtstack.executor.processors.
class PythonProcessor {
 public:
  explicit PythonProcessor(py::object call) : call_(call.release().ptr(), drop) {}

  void operator()(const NextLogits& next) const { (*this)(std::span(&next, 1)); }

  // Python gets copies, since it may keep them.
  void operator()(std::span<const NextLogits> batch) const {
    is_tier_thread = true;
    const py::gil_scoped_acquire gil;
    std::vector<py::array_t<float>> copies;
    py::list entries;
    for (const NextLogits& next : batch) {
      copies.emplace_back(std::ssize(next.logits), next.logits.data());
      py::list tokens;
      for (const auto beam : next.tokens) tokens.append(to_python(beam));
      entries.append(py::make_tuple(next.request_id, copies.back(), tokens, next.client_id));
    }
    const py::object failure = py::handle(call_.get())(entries);
    if (!failure.is_none()) throw std::runtime_error(failure.cast<std::string>());
    for (std::size_t i = 0; i < batch.size(); ++i) {
      std::copy_n(copies[i].data(), batch[i].logits.size(), batch[i].logits.begin());
    }
  }

 private:
  // On any thread. This may free the executor's owner, whose finalizer must not wait here.
  static void drop(PyObject* call) {
    const bool was_marked = std::exchange(is_tier_thread, true);
    const PyGILState_STATE gil = PyGILState_Ensure();
    Py_DECREF(call);
    PyGILState_Release(gil);
    is_tier_thread = was_marked;
  }

  std::shared_ptr<PyObject> call_;
};

}  // namespace trtstack::bindings
