add_custom_target(gpu_benchmarks)

# trtstack_add_kernel_benchmark(<name> SOURCES ... PLUGINS <op>... [LIBRARIES ...])
function(trtstack_add_kernel_benchmark name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PLUGINS;LIBRARIES")
  list(TRANSFORM arg_PLUGINS PREPEND trtstack_)
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE trtstack_cudart ${arg_PLUGINS} ${arg_LIBRARIES})
  add_dependencies(gpu_benchmarks ${name})
endfunction()

trtstack_add_kernel_benchmark(adapters_benchmark SOURCES adapters_benchmark.cpp PLUGINS adapters)
trtstack_add_kernel_benchmark(all_reduce_benchmark SOURCES all_reduce_benchmark.cpp
  PLUGINS gpu_device norm paged_attention)
trtstack_add_kernel_benchmark(attention_benchmark SOURCES attention_benchmark.cu
  PLUGINS ceiling_probes paged_attention)
trtstack_add_kernel_benchmark(experts_benchmark SOURCES experts_benchmark.cpp PLUGINS experts)
trtstack_add_kernel_benchmark(fp4_benchmark SOURCES fp4_benchmark.cpp PLUGINS dense_gemm)
trtstack_add_kernel_benchmark(fused_benchmark SOURCES fused_benchmark.cpp
  PLUGINS activation dense_gemm fused_gemm norm weight_only_gemm)
trtstack_add_kernel_benchmark(latent_benchmark SOURCES latent_benchmark.cpp
  PLUGINS clamped_gate grouped_product latent_attention pick_experts streams)
trtstack_add_kernel_benchmark(sampling_benchmark SOURCES sampling_benchmark.cpp PLUGINS sampling)
trtstack_add_kernel_benchmark(scan_benchmark SOURCES scan_benchmark.cpp PLUGINS recurrent)

if(TARGET CUDA::cublasLt)
  trtstack_add_kernel_benchmark(gemm_benchmark SOURCES gemm_benchmark.cpp
    PLUGINS block_fp8_gemm dense_gemm weight_only_gemm LIBRARIES CUDA::cublasLt)
else()
  message(STATUS "gemm_benchmark is left out: this CUDA toolkit has no cuBLASLt, its baseline")
endif()
