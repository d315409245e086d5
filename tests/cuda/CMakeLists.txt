if(NOT TARGET trtstack_cuda_headers)
  return()
endif()

# Tests are host code, so the two flavours link the same objects.
add_library(trtstack_cuda_test_main STATIC support/main.cpp)
target_include_directories(trtstack_cuda_test_main SYSTEM PUBLIC ${TRTSTACK_NCCL_FOLDER})
target_link_libraries(trtstack_cuda_test_main PUBLIC trtstack_run_cases trtstack_cuda_headers)
if(TRTSTACK_CUDA_ENABLED)
  add_library(trtstack_real_card OBJECT EXCLUDE_FROM_ALL support/real_card.cpp)
  target_link_libraries(trtstack_real_card PUBLIC trtstack_cuda_test_main trtstack_cudart)
endif()
if(TRTSTACK_CUDA_EMULATED)
  add_library(trtstack_emulated_cards OBJECT support/emulated_cards.cpp)
  target_link_libraries(trtstack_emulated_cards
                        PUBLIC trtstack_cuda_test_main trtstack_cudart_emulated)
endif()

# Builds everything that the label `cuda` or `gpu` runs.
add_custom_target(cuda_tests)
add_custom_target(gpu_tests)

# trtstack_add_gpu_test(<name> <program> <arguments>...) is skipped where a case cannot run. The
# program is built only for gpu_tests.
function(trtstack_add_gpu_test name program)
  set_target_properties(${program} PROPERTIES EXCLUDE_FROM_ALL ON)
  add_dependencies(gpu_tests ${program})
  add_test(NAME ${name} COMMAND ${program} ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS gpu TIMEOUT 900 SKIP_RETURN_CODE 77)
endfunction()

# trtstack_add_kernel_test(<name> [EMULATED_ONLY] [HAS_SLOW_CASES] SOURCES ... PLUGINS <op>...)
#
# Defines <name>_emulated (label cuda) and <name>_gpu (label gpu; skipped where there is none).
# With HAS_SLOW_CASES, the former leaves the doctest suite "slow" to <name>_emulated_slow (label
# slow).
function(trtstack_add_kernel_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "EMULATED_ONLY;HAS_SLOW_CASES" "" "SOURCES;PLUGINS")
  list(TRANSFORM arg_PLUGINS PREPEND trtstack_)
  add_library(${name} OBJECT ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC trtstack_cuda_test_main)
  if(TRTSTACK_CUDA_ENABLED AND NOT arg_EMULATED_ONLY)
    add_executable(${name}_gpu)
    target_link_libraries(${name}_gpu PRIVATE ${name} trtstack_real_card ${arg_PLUGINS})
    trtstack_add_gpu_test(${name}_gpu ${name}_gpu)
  endif()
  if(TRTSTACK_CUDA_EMULATED)
    list(TRANSFORM arg_PLUGINS APPEND _emulated)
    add_executable(${name}_emulated)
    target_link_libraries(${name}_emulated PRIVATE ${name} trtstack_emulated_cards ${arg_PLUGINS})
    add_dependencies(cuda_tests ${name}_emulated)
    if(arg_HAS_SLOW_CASES)
      add_test(NAME ${name}_emulated COMMAND ${name}_emulated --test-suite-exclude=slow)
      add_test(NAME ${name}_emulated_slow COMMAND ${name}_emulated --test-suite=slow)
      set_tests_properties(${name}_emulated_slow PROPERTIES LABELS slow TIMEOUT 3600)
    else()
      add_test(NAME ${name}_emulated COMMAND ${name}_emulated)
    endif()
    set_tests_properties(${name}_emulated PROPERTIES LABELS cuda TIMEOUT 900)
  endif()
endfunction()

add_subdirectory(kernels)
add_subdirectory(self_test)
add_subdirectory(ranks)
add_subdirectory(sizing)
add_subdirectory(loading)
