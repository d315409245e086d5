target_sources(trtstack_cpu PRIVATE kernel_set.cpp portable.cpp portable_word_attention.cpp
               portable_encoder.cpp probes.cpp)
set_source_files_properties(probes.cpp TARGET_DIRECTORY trtstack_cpu
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Only these objects may use instructions past the baseline; kernel_set.cpp checks for them first.
# `vectors` names the set's simd_*.h. Its first user has every kernel; others only their SOURCES.
function(trtstack_add_kernel_set name vectors)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;OPTIONS")
  set(objects trtstack_cpu_${name})
  add_library(${objects} OBJECT probes.cpp ${arg_SOURCES})
  if(name STREQUAL vectors)
    target_sources(${objects} PRIVATE float_product.cpp quantize.cpp scan.cpp vector_kernels.cpp
                   word_attention.cpp encoder_attention.cpp)
  endif()
  target_link_libraries(${objects} PRIVATE trtstack_headers)
  target_compile_definitions(${objects} PRIVATE TRTSTACK_SIMD=${name} TRTSTACK_SIMD_${vectors})
  target_compile_options(${objects} PRIVATE ${arg_OPTIONS})
  target_sources(trtstack_cpu PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(ymm -mavx2 -mfma -mf16c)
  set(zmm -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  trtstack_add_kernel_set(avx2 avx2 SOURCES avx2_integers.cpp OPTIONS ${ymm})
  trtstack_add_kernel_set(avx_vnni avx2 SOURCES dot_product.cpp OPTIONS ${ymm} -mavxvnni)
  trtstack_add_kernel_set(avx512 avx512 SOURCES dot_product.cpp mixed_product.cpp OPTIONS ${zmm})
  trtstack_add_kernel_set(avx512_bf16 avx512 SOURCES bfloat16_product.cpp
                          OPTIONS ${zmm} -mavx512bf16)
  trtstack_add_kernel_set(amx avx512 SOURCES amx_products.cpp
                          OPTIONS ${zmm} -mamx-tile -mamx-int8 -mamx-bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  trtstack_add_kernel_set(neon neon SOURCES dot_product.cpp OPTIONS -march=armv8.2-a+dotprod)
  trtstack_add_kernel_set(i8mm neon SOURCES i8mm_integers.cpp
                          OPTIONS -march=armv8.2-a+dotprod+i8mm)
endif()
