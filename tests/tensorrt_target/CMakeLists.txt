if(NOT TRTSTACK_TENSORRT_ENABLED)
  return()
endif()

add_executable(plugin_round_trip plugin_round_trip.cpp)
target_link_libraries(plugin_round_trip PRIVATE trtstack_tensorrt_headers ${CMAKE_DL_LIBS})

add_subdirectory(stand_in)
