add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(tensorrt)

add_library(trtstack_backends STATIC
  gpu_backend.cpp open_runner.cpp
  self_test/card_check.cpp self_test/case.cpp self_test/catalog.cpp self_test/engine_cases.cpp
  self_test/pass_record.cpp self_test/random_matrix.cpp self_test/random_plan.cpp self_test/rig.cpp
  self_test/self_test.cpp self_test/steps.cpp)
trtstack_compile_together(trtstack_backends)
target_link_libraries(trtstack_backends
  PUBLIC trtstack_cpu trtstack_runtime PRIVATE ${CMAKE_DL_LIBS})
