add_library(trtstack_cudart_emulated STATIC
  access.cpp api_device.cpp api_errors.cpp api_memory.cpp api_streams.cpp block.cpp fiber.cpp
  fragment_layouts.cpp instrumentation.cpp memory.cpp settings.cpp source_lines.cpp stream.cpp
  hopper_copies.cpp hopper_products.cpp warp_operations.cpp)
target_include_directories(trtstack_cudart_emulated PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(trtstack_cudart_emulated PUBLIC trtstack_cuda_headers
                      PRIVATE trtstack_cutlass ${CMAKE_DL_LIBS})

# trtstack_add_emulated_library(<name> <sources>...): .cu files are compiled for the emulator.
function(trtstack_add_emulated_library name)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  # The sanitizers' run-time libraries are not linked: instrumentation.cpp answers their calls.
  set(device_options
      -O2 -g1 -fno-strict-aliasing -Wno-unknown-pragmas -fsanitize=thread,alignment
      --param=tsan-instrument-func-entry-exit=0)
  set(sources "")
  foreach(source IN LISTS ARGN)
    if(source MATCHES "\\.cu$")
      # A file has one language in a folder, and nvcc has claimed this one.
      cmake_path(ABSOLUTE_PATH source NORMALIZE OUTPUT_VARIABLE kernel)
      cmake_path(GET source FILENAME file)
      set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name}_sources)
      cmake_path(RELATIVE_PATH kernel BASE_DIRECTORY ${folder})  # the same text in every clone
      set(source ${folder}/${file}.cpp)
      file(CONFIGURE OUTPUT ${source} CONTENT
           "#include \"cuda/emulator/builtins.h\"\n#include \"${kernel}\"\n")
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${device_options}")
    endif()
    list(APPEND sources ${source})
  endforeach()
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} BEFORE PRIVATE ${here}/twin)
  target_link_libraries(${name} PUBLIC trtstack_cudart_emulated)
endfunction()
