add_library(fake_llguidance SHARED fake_llguidance.cpp)
target_link_libraries(fake_llguidance PRIVATE trtstack_headers)

trtstack_add_test(executor_test LABEL host
  SOURCES
    admission_test.cpp
    beams_test.cpp
    fake_model.cpp
    fake_runner.cpp
    fake_store.cpp
    generation_test.cpp
    guided_test.cpp
    harness.cpp
    lifecycle_test.cpp
    processors_test.cpp
    property_test.cpp
    reference.cpp
    reuse_test.cpp
    scheduling_test.cpp
    speculation_test.cpp
    state_test.cpp
    tiered_test.cpp
  LIBRARIES trtstack_executor fake_llguidance)
target_compile_definitions(executor_test PRIVATE FAKE_LLGUIDANCE="$<TARGET_FILE:fake_llguidance>")
trtstack_compile_together(executor_test)
