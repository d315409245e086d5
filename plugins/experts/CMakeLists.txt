add_compile_definitions(TRTSTACK_EVERY_KERNEL=$<BOOL:${TRTSTACK_EVERY_KERNEL}>)
trtstack_add_plugin(experts SOURCES experts.cpp fp8_products.cu gate_slots.cu product.cu
                    routing.cu)
foreach(flavour IN ITEMS "" _emulated)
  if(TARGET trtstack_experts${flavour})
    target_link_libraries(trtstack_experts${flavour}
      PUBLIC trtstack_block_fp8_gemm${flavour} trtstack_weight_only_gemm${flavour})
  endif()
endforeach()
