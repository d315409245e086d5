# trtstack_add_plugin(<op> SOURCES ... [VENDOR_SOURCES ...] [STAND_IN_SOURCES ...])
#
# Defines trtstack_<op> and trtstack_<op>_emulated, and adds them to trtstack_plugins and
# trtstack_plugins_emulated. VENDOR_SOURCES use CUTLASS and are only in the real flavour;
# STAND_IN_SOURCES take their place in the emulated one.
function(trtstack_add_plugin op)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;VENDOR_SOURCES;STAND_IN_SOURCES")
  if(TRTSTACK_CUDA_ENABLED)
    add_library(trtstack_${op} STATIC ${arg_SOURCES} ${arg_VENDOR_SOURCES})
    target_link_libraries(trtstack_${op} PUBLIC trtstack_cudart PRIVATE trtstack_cutlass)
    target_link_libraries(trtstack_plugins INTERFACE trtstack_${op})
    add_dependencies(trtstack_plugins trtstack_${op})
  endif()
  if(TRTSTACK_CUDA_EMULATED)
    trtstack_add_emulated_library(trtstack_${op}_emulated ${arg_SOURCES} ${arg_STAND_IN_SOURCES})
    target_link_libraries(trtstack_${op}_emulated PRIVATE trtstack_cutlass)
    target_link_libraries(trtstack_plugins_emulated INTERFACE trtstack_${op}_emulated)
    add_dependencies(trtstack_plugins_emulated trtstack_${op}_emulated)
  endif()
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
