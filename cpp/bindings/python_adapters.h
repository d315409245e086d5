// Adapters from trtstack.adapters: given whole, or read by Python when the executor asks for one.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "bindings/python_store.h"
#include "trtstack/adapter.h"

namespace trtstack::bindings {

// Of a dense array. An absent one is empty.
template <class T>
std::vector<T> elements_of(const py::handle& array) {
  if (array.is_none()) return {};
  const py::buffer_info view = py::reinterpret_borrow<py::buffer>(array).request();
  if (!view.item_type_is_equivalent_to<T>() || PyBuffer_IsContiguous(view.view(), 'C') == 0) {
    throw std::invalid_argument("an adapter's arrays must be dense, and float32 or int32");
  }
  const auto* first = static_cast<const T*>(view.ptr);
  return {first, first + view.size};
}

inline Adapter to_adapter(const py::iterable& matrices) {
  Adapter adapter;
  for (const py::handle matrix : matrices) {
    AdaptedMatrix& own = adapter.emplace_back();
    own.plan = matrix.attr("plan").cast<std::int32_t>();
    own.operation = matrix.attr("operation").cast<std::int32_t>();
    own.matrix = matrix.attr("matrix").cast<std::int32_t>();
    own.gains = elements_of<float>(matrix.attr("gains"));
    for (const py::handle part : matrix.attr("parts")) {
      own.parts.push_back({.outputs = elements_of<std::int32_t>(part.attr("outputs")),
                           .rank = static_cast<std::int32_t>(py::len(part.attr("a"))),
                           .a = elements_of<float>(part.attr("a")),
                           .b = elements_of<float>(part.attr("b"))});
    }
  }
  return adapter;
}

// Requests share one, and need no GIL to drop it.
struct SharedAdapter {
  std::shared_ptr<const Adapter> weights;
};

// Its thread takes the GIL as a tier's does. A ValueError refuses the adapter.
inline std::function<Adapter(const std::string&)> to_adapter_loader(py::object load) {
  const std::shared_ptr<PyObject> held(load.release().ptr(), [](PyObject* object) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    Py_DECREF(object);
    PyGILState_Release(gil);
  });
  return [held](const std::string& task) {
    is_tier_thread = true;
    const py::gil_scoped_acquire gil;
    try {
      return to_adapter(py::handle(held.get())(py::bytes(task)));
    } catch (const py::error_already_set& error) {
      const std::string text = py::bytes(py::str(error.value()).attr("encode")("utf-8", "replace"));
      if (error.matches(PyExc_ValueError)) throw std::invalid_argument(text);
      throw std::runtime_error("the adapter could not be read: " + text);
    }
  };
}

inline void bind_adapters(py::module_& module) {
  py::class_<SharedAdapter>(module, "Adapter").def(py::init([](const py::iterable& matrices) {
    return SharedAdapter{std::make_shared<const Adapter>(to_adapter(matrices))};
  }));
}

}  // namespace trtstack::bindings
