#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <string>
#include <vector>

#include "bindings/from_python.h"
#include "bindings/to_python.h"
#include "runtime/ranks/forecast.h"

namespace trtstack::bindings {

inline py::dict forecast_to_python(const std::string& engine_dir, const py::dict& config,
                                   const std::vector<std::array<std::size_t, 3>>& given) {
  std::vector<StepRoom> rooms;
  rooms.reserve(given.size());
  for (const auto& [free, row, output] : given) rooms.push_back({free, row, output});
  const Forecast found = forecast_sizes(engine_dir, strictly(to_executor_config, config), rooms);
  return py::dict("max_batch_size"_a = found.limits.max_slices,
                  "max_num_tokens"_a = found.limits.max_tokens,
                  "max_seq_len"_a = found.kv.max_seq_len, "step_bytes"_a = found.step_bytes,
                  "blocks"_a = found.kv.blocks, "running_states"_a = found.states.num_running,
                  "snapshots"_a = found.states.num_snapshots);
}

inline void bind_forecast(py::module_& module) {
  module.def("forecast_sizes", &forecast_to_python, "engine_dir"_a, "config"_a, "rooms"_a);
}

}  // namespace trtstack::bindings
