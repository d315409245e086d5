# A project of its own, since it needs clang and instruments everything. scripts/fuzz builds it.
cmake_minimum_required(VERSION 3.25)
project(trtstack_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(TRTSTACK_CUDA OFF CACHE STRING "")
add_compile_options(-O1 -gline-tables-only -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined,fuzzer)
add_subdirectory(../.. trtstack EXCLUDE_FROM_ALL)

# The kernels' inner loops are checked but not traced: that would slow each run and guide nothing.
foreach(traced trtstack_runtime trtstack_cpu trtstack_kv_cache)
  target_compile_options(${traced} PRIVATE -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp)
endforeach()

add_executable(fuzz_engine engine_fuzzer.cpp fenced_device.cpp json_mutator.cpp)
target_link_libraries(fuzz_engine PRIVATE trtstack_cpu trtstack_json)

add_executable(fuzz_frame frame_fuzzer.cpp)
target_link_libraries(fuzz_frame PRIVATE trtstack_kv_cache)
