trtstack_add_test(soak_test LABEL host SOURCES soak_test.cpp LIBRARIES trtstack ${CMAKE_DL_LIBS})

# Without the llguidance package and a shared libpython, the soak has no grammars and says so.
if(Python_Interpreter_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -c
    "import sysconfig as s; print(end=s.get_path('platlib'))" OUTPUT_VARIABLE packages)
  execute_process(COMMAND ${Python_EXECUTABLE} -c
    "import sysconfig as s; print(*s.get_config_vars('LIBDIR', 'INSTSONAME'), sep='/', end='')"
    OUTPUT_VARIABLE libpython)
endif()
target_compile_definitions(soak_test PRIVATE
  LLGUIDANCE="${packages}/llguidance/_lib.abi3.so"
  LIBPYTHON="${libpython}"
  STORED_ENGINES="${PROJECT_SOURCE_DIR}/tests/compatibility/version-1")
