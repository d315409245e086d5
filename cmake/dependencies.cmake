# Header-only libraries come from the system, or else from their wheels.

find_package(Threads REQUIRED)
if(TRTSTACK_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.11 QUIET COMPONENTS Interpreter)
endif()

# Defines the interface library `name` for the folder that holds `header`. `wheel_folder` is where
# a wheel keeps it, relative to site-packages.
function(trtstack_header_library name header wheel_folder advice)
  set(search_paths "")
  if(Python_Interpreter_FOUND)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
      OUTPUT_VARIABLE search_paths)
    list(TRANSFORM search_paths APPEND /${wheel_folder})
  endif()
  find_path(folder ${header} PATHS ${search_paths} NO_CACHE)
  if(NOT folder)
    message(FATAL_ERROR "${header} was not found: ${advice}")
  endif()
  add_library(${name} INTERFACE)
  target_include_directories(${name} SYSTEM INTERFACE ${folder})
endfunction()

trtstack_header_library(trtstack_json nlohmann/json.hpp nlohmann_json/include
  "install nlohmann-json3-dev, or run `pip install nlohmann-json`")
