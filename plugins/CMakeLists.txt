# trtstack_add_plugin(<op> ...) takes the arguments of trtstack_add_cuda_library. It defines
# trtstack_<op> and adds it to trtstack_plugins, in each flavour.
function(trtstack_add_plugin op)
  trtstack_add_cuda_library(trtstack_${op} ${ARGN})
  foreach(flavour IN ITEMS "" _emulated)
    if(TARGET trtstack_${op}${flavour})
      target_link_libraries(trtstack_plugins${flavour} INTERFACE trtstack_${op}${flavour})
      add_dependencies(trtstack_plugins${flavour} trtstack_${op}${flavour})
    endif()
  endforeach()
endfunction()

# Listing a file makes an interface library a target that can be built by name.
if(TRTSTACK_CUDA_ENABLED)
  add_library(trtstack_plugins INTERFACE common/check.h)
endif()
if(TRTSTACK_CUDA_EMULATED)
  add_library(trtstack_plugins_emulated INTERFACE common/check.h)
endif()

file(GLOB operations CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(operation IN LISTS operations)
  cmake_path(GET operation PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
