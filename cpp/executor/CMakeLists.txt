file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(trtstack_executor STATIC ${sources})
target_link_libraries(trtstack_executor PUBLIC trtstack_kv_cache PRIVATE trtstack_json ${CMAKE_DL_LIBS})
trtstack_compile_together(trtstack_executor)
set_source_files_properties(guided/vocabulary.cpp open_engine.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
