# trtstack_add_code_hash(<name> FOLDERS <of sources>... [SETTINGS <text>...])
#
# The library trtstack_<name> defines <name>(), which returns a hash of the sources, the settings
# and the host's compiler and flags. It is the same wherever the tree lies, and follows every edit.
# The build runs this same file as a script to write it.

if(CMAKE_SCRIPT_MODE_FILE)
  include(${INPUTS})
  set(description ${settings})
  foreach(source IN LISTS sources)
    file(SHA256 ${source} hash)
    list(APPEND description ${source} ${hash})
  endforeach()
  string(SHA256 hash "${description}")
  file(WRITE ${OUTPUT} "#include \"support/code_hashes.h\"\n"
                       "const char* trtstack::${NAME}() { return \"${hash}\"; }\n")
  return()
endif()

function(trtstack_add_code_hash name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;SETTINGS")
  set(sources cmake/compiler.cmake)
  foreach(folder IN LISTS arg_FOLDERS)
    set(patterns *.h *.cpp *.cu *.cuh CMakeLists.txt)
    list(TRANSFORM patterns PREPEND ${PROJECT_SOURCE_DIR}/${folder}/)
    file(GLOB_RECURSE found RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS ${patterns})
    list(APPEND sources ${found})
  endforeach()
  string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
  set(settings ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} ${CMAKE_CXX_FLAGS}
               ${CMAKE_CXX_FLAGS_${type}} ${arg_SETTINGS})
  set(stem ${PROJECT_BINARY_DIR}/${name})
  file(GENERATE OUTPUT ${stem}.cmake
       CONTENT "set(sources [==[${sources}]==])\nset(settings [==[${settings}]==])\n")
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/)
  add_custom_command(OUTPUT ${stem}.cpp
    COMMAND ${CMAKE_COMMAND} -DNAME=${name} -DINPUTS=${stem}.cmake -DOUTPUT=${stem}.cpp
            -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    DEPENDS ${sources} ${stem}.cmake WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} VERBATIM)
  add_library(trtstack_${name} STATIC ${stem}.cpp)
  target_link_libraries(trtstack_${name} PRIVATE trtstack_headers)
endfunction()
