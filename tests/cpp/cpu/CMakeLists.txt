trtstack_add_test(cpu_test LABEL host
  SOURCES
    attention_test.cpp experts_test.cpp kernel_set_test.cpp linear_test.cpp matrices.cpp
    number_formats_test.cpp rig.cpp row_operations_test.cpp sampler_test.cpp system_test.cpp
    thread_pool_test.cpp core_turn_test.cpp
  LIBRARIES trtstack_cpu)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(cpu_test PRIVATE amx_emulator.cpp x86_emulator.cpp)
endif()
trtstack_compile_together(cpu_test)
# The longest under the sanitizers, so it starts first.
set_tests_properties(cpu_test PROPERTIES COST 100)
