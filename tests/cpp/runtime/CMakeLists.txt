trtstack_add_test(runtime_test LABEL host
  SOURCES plan_reader_test.cpp ranks_test.cpp sizing_test.cpp
  LIBRARIES trtstack_cpu trtstack_runtime trtstack_json)
trtstack_compile_together(runtime_test)
