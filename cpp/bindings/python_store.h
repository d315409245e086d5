// Shared stores, whose clients are Python's. Tier threads take the GIL for each call, which
// is safe since trtstack.executor stops them, with the GIL released, before the interpreter exits.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "kv_cache/tiers/stores/block_store.h"

namespace trtstack::bindings {

namespace py = pybind11;

// The garbage collector may run a finalizer on such a thread, which must not then wait for it.
inline thread_local bool is_tier_thread = false;

// Wraps a BlockStore of trtstack.executor.stores.
class PythonStore final : public BlockStore {
 public:
  PythonStore(const std::string& url, StoreTtl ttl) {
    const py::gil_scoped_acquire gil;
    const auto ttl_s = ttl ? std::optional(ttl->count()) : std::nullopt;
    store_ =
        py::module_::import("trtstack.executor.stores").attr("open_store")(url, ttl_s).release();
  }
  PythonStore(const PythonStore&) = delete;
  PythonStore& operator=(const PythonStore&) = delete;

  ~PythonStore() override {
    is_tier_thread = true;
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject* result = PyObject_CallMethod(store_.ptr(), "close", nullptr);
    if (result == nullptr) PyErr_WriteUnraisable(store_.ptr());
    Py_XDECREF(result);
    Py_DECREF(store_.ptr());
    PyGILState_Release(gil);
    is_tier_thread = false;  // an executor that fails to open is destroyed by its caller
  }

  std::vector<bool> touch(std::span<const BlockKey> keys) override {
    std::vector<std::string> names;
    names.reserve(keys.size());
    for (const BlockKey& key : keys) names.push_back(store_name(key));
    std::vector<bool> found;
    with_gil([&] { found = store_.attr("touch")(names).cast<std::vector<bool>>(); });
    return found;
  }

  std::optional<std::size_t> get(const BlockKey& key, std::span<std::byte> buffer) override {
    std::optional<std::size_t> size;
    with_gil([&] {
      const auto destination = py::memoryview::from_memory(buffer.data(), std::ssize(buffer));
      const py::object value = store_.attr("get")(store_name(key), destination);
      if (value.is_none()) return;
      const py::buffer_info bytes = py::buffer(value).request();
      size = bytes.size * bytes.itemsize;
      if (value.is(destination) || size != buffer.size()) return;
      const py::gil_scoped_release release;
      std::memcpy(buffer.data(), bytes.ptr, buffer.size());
    });
    return size;
  }

  void put(const BlockKey& key, std::span<const std::byte> value) override {
    with_gil([&] {
      store_.attr("put")(store_name(key),
                         py::memoryview::from_memory(value.data(), std::ssize(value)));
    });
  }

  void erase(const BlockKey& key) override {
    with_gil([&] { store_.attr("erase")(store_name(key)); });
  }

 private:
  // Python would otherwise map and unmap a stack for each call.
  struct KeptThreadState {
    KeptThreadState() { py::gil_scoped_acquire().inc_ref(); }
    KeptThreadState(const KeptThreadState&) = delete;
    KeptThreadState& operator=(const KeptThreadState&) = delete;
    // NOLINTNEXTLINE(bugprone-exception-escape): only the first use of pybind11 can throw
    ~KeptThreadState() { py::gil_scoped_acquire().dec_ref(); }
  };

  template <typename Call>
  static void with_gil(Call call) {
    static thread_local const KeptThreadState kept;
    is_tier_thread = true;
    const py::gil_scoped_acquire gil;
    try {
      call();
    } catch (const py::error_already_set& error) {
      const std::string text = py::str(error.value());
      if (error.matches(PyExc_ConnectionError)) throw StoreUnavailable(text);
      throw std::runtime_error(text);
    }
  }

  py::handle store_;  // an owned reference, which may be dropped only with the GIL
};

inline void bind_stores(py::module_& module) {
  store_opener = [](const std::string& url, StoreTtl ttl) {
    return std::make_unique<PythonStore>(url, ttl);
  };
  module.attr("STORE_TIMEOUT_S") = kStoreTimeout.count();
  module.attr("DEFAULT_STORE_TTL_S") = kDefaultStoreTtl.count();
  module.def("is_tier_thread", [] { return is_tier_thread; });
}

}  // namespace trtstack::bindings
