#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>

#include "bindings/to_python.h"
#include "trtstack/profiler.h"

namespace trtstack::bindings {

inline py::list ceilings_of(const Profiler& profiler) {
  py::list ranks;
  for (const Ceilings& ceilings : profiler.ceilings()) {
    ranks.append(py::dict("bytes_read"_a = ceilings.bytes_read,
                          "float_operations"_a = ceilings.float_operations,
                          "eight_bit_operations"_a = ceilings.eight_bit_operations));
  }
  return ranks;
}

inline py::tuple take_steps(Profiler& profiler) {
  const Profiler::Recording recording = profiler.take();
  py::list steps;
  for (const StepProfile& step : recording.steps) {
    steps.append(py::dict("slices"_a = step.slices, "num_outputs"_a = step.num_outputs,
                          "num_samples"_a = step.num_samples, "times"_a = step.times));
  }
  return py::make_tuple(steps, recording.num_dropped);
}

inline void bind_profiler(py::module_& module) {
  py::class_<Profiler, std::shared_ptr<Profiler>>(module, "Profiler")
      .def(py::init<std::size_t>(), "max_bytes"_a = Profiler::kDefaultBytes)
      .def("ceilings", &ceilings_of)
      .def("take", &take_steps);
}

}  // namespace trtstack::bindings
