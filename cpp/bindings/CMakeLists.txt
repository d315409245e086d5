# The Python module trtstack._executor. One translation unit: pybind11 is slow to compile.
find_package(pybind11 3 CONFIG REQUIRED)

pybind11_add_module(_executor NO_EXTRAS module.cpp)
target_link_libraries(_executor PRIVATE trtstack::trtstack)
install(TARGETS _executor LIBRARY DESTINATION trtstack)
