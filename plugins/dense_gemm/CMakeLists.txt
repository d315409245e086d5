set(stand_in ${PROJECT_SOURCE_DIR}/tests/cuda/emulator/cutlass_stand_in.cpp)
set_source_files_properties(${stand_in} PROPERTIES COMPILE_OPTIONS -fpermissive)

trtstack_add_plugin(dense_gemm SOURCES dense_gemm.cpp STAND_IN_SOURCES few_rows_sm90.cu ${stand_in})
trtstack_add_sources_by_card(trtstack_dense_gemm
  HOPPER cutlass_16bit_sm90.cu cutlass_fp8_sm90.cu few_rows_sm90.cu
  OTHERS cutlass_sm80.cu)
