trtstack_header_library(trtstack_doctest doctest/doctest.h doctest "install doctest-dev")

add_library(trtstack_test_main STATIC cpp/main.cpp)
target_include_directories(trtstack_test_main PUBLIC .)
target_link_libraries(trtstack_test_main PUBLIC trtstack_doctest trtstack_headers)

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

add_subdirectory(cpp)
add_subdirectory(robustness)
add_subdirectory(cuda)
add_subdirectory(tensorrt_target)
