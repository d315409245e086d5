// The self-test, a case at a time, so that Python can show each and handle Ctrl-C.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <vector>

#include "backends/self_test/card_check.h"

namespace trtstack::bindings {

inline void bind_self_test(pybind11::module_& module) {
  using namespace pybind11::literals;
  struct SelfTest {
    self_test::CardCheck check;
    std::vector<self_test::Case> cases = self_test::catalog(check.card().count);
  };
  pybind11::class_<SelfTest>(module, "SelfTest")
      .def(pybind11::init<>())
      .def("card", [](const SelfTest& test) { return test.check.card().name; })
      .def("__len__", [](const SelfTest& test) { return test.cases.size(); })
      .def(
          "run",
          [](SelfTest& test, std::size_t index) {
            const self_test::Outcome outcome = test.check.run(test.cases.at(index));
            return pybind11::dict("name"_a = outcome.name, "error"_a = outcome.error,
                                  "bound"_a = outcome.bound, "fault"_a = outcome.fault,
                                  "ran_to_end"_a = outcome.ran_to_end);
          },
          "index"_a);
}

}  // namespace trtstack::bindings
