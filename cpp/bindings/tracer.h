// For trtstack.executor.tracing.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "backends/tracing/tracer.h"
#include "bindings/from_python.h"

namespace trtstack::bindings {

inline pybind11::bytes as_python_bytes(const std::vector<float>& floats) {
  return {reinterpret_cast<const char*>(floats.data()), floats.size() * sizeof(float)};
}

inline void bind_tracer(pybind11::module_& module) {
  using namespace pybind11::literals;
  using Slice = std::tuple<std::int32_t, std::int32_t, Tokens>;
  pybind11::class_<Tracer>(module, "Tracer")
      .def(pybind11::init([](const std::string& engine_dir, const pybind11::dict& config,
                             const std::vector<std::string>& operations) {
             return std::make_unique<Tracer>(engine_dir, strictly(to_executor_config, config),
                                             operations);
           }),
           "engine_dir"_a, "config"_a, "operations"_a)
      .def(
          "step",
          [](Tracer& tracer, const std::vector<Slice>& given, float temperature,
             std::uint64_t seed) {
            std::vector<TracedSlice> slices;
            slices.reserve(given.size());
            for (const auto& [slot, start, tokens] : given) slices.push_back({slot, start, tokens});
            const TracedStep step = tracer.step(slices, temperature, seed);
            pybind11::list values;
            for (const std::vector<float>& value : step.values)
              values.append(as_python_bytes(value));
            return std::pair(step.drawn, values);
          },
          "slices"_a, "temperature"_a, "seed"_a)
      .def("guess", &Tracer::guess, "prompt"_a, "depth"_a);
}

}  // namespace trtstack::bindings
