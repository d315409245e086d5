cmake_minimum_required(VERSION 3.25)
project(trtstack LANGUAGES CXX)

option(TRTSTACK_PYTHON "Build the Python module" ${SKBUILD})
option(TRTSTACK_TESTS "Build the C++ tests, examples and benchmarks" OFF)
option(TRTSTACK_WERROR "Treat warnings as errors" OFF)
set(TRTSTACK_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/compiler.cmake)
include(cmake/dependencies.cmake)

add_subdirectory(cpp)

if(TRTSTACK_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
