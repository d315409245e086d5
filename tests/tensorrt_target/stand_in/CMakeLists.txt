# Links a stand-in for TensorRT's library into the emulated back end, whose emulator it must share.
if(NOT TARGET trtstack_tensorrt_emulated)
  return()
endif()

set(generator ${CMAKE_CURRENT_SOURCE_DIR}/write_unimplemented.py)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/unimplemented.h)
add_custom_command(OUTPUT ${generated}
  COMMAND ${Python_EXECUTABLE} ${generator} ${tensorrt_headers} ${generated}
  DEPENDS ${generator} ${tensorrt_headers}/NvInferImpl.h)

add_library(tensorrt_stand_in OBJECT
  context.cpp layers.cpp network.cpp rtx.cpp runtime.cpp ${generated})
target_include_directories(tensorrt_stand_in SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(tensorrt_stand_in
  PRIVATE trtstack_tensorrt_headers trtstack_cudart_emulated trtstack_json)
target_link_libraries(trtstack_tensorrt_emulated PRIVATE tensorrt_stand_in)
