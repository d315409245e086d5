# cmake -S examples/cpp -B build/example -DCMAKE_BUILD_TYPE=Release
# cmake --build build/example --target generate_example
cmake_minimum_required(VERSION 3.25)
project(generate_example LANGUAGES CXX)

if(NOT TARGET trtstack::trtstack)
  add_subdirectory(../.. trtstack)
endif()

add_executable(generate_example generate.cpp)
target_link_libraries(generate_example PRIVATE trtstack::trtstack)
