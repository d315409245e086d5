trtstack_header_library(trtstack_doctest doctest/doctest.h doctest "install doctest-dev")

# Assertions are slow to optimize, and the time of a test is spent in the code that it tests.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Og>")

add_library(trtstack_run_cases STATIC cpp/run_cases.cpp)
target_include_directories(trtstack_run_cases PUBLIC .)
target_link_libraries(trtstack_run_cases PUBLIC trtstack_doctest)

add_library(trtstack_test_main STATIC cpp/main.cpp)
target_link_libraries(trtstack_test_main PUBLIC trtstack_run_cases trtstack_headers)

add_custom_target(host_tests)

# trtstack_add_test(name LABEL host|cuda SOURCES ... LIBRARIES ...)
function(trtstack_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" LABEL "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE trtstack_test_main ${arg_LIBRARIES})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES LABELS ${arg_LABEL} TIMEOUT 900)
  if(arg_LABEL STREQUAL host)
    add_dependencies(host_tests ${name})
  endif()
endfunction()

add_executable(run_cases_test cpp/run_cases_test.cpp)
target_link_libraries(run_cases_test PRIVATE trtstack_test_main)
add_dependencies(host_tests run_cases_test)
add_test(NAME run_cases_test COMMAND sh -c [[
  status_of() { "$0" --test-case="$1"; test $? = $2 || exit 1; }
  status_of "no such case" 1
  status_of "a loop over nothing" 1
  status_of "a skip" 77
  status_of "a skip after a failure" 1]] $<TARGET_FILE:run_cases_test>)
set_tests_properties(run_cases_test PROPERTIES LABELS host)

add_subdirectory(cpp)
add_subdirectory(robustness)
add_subdirectory(cuda)
add_subdirectory(tensorrt_target)
