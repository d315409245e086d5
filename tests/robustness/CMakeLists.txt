trtstack_add_test(soak_test LABEL host SOURCES soak_test.cpp LIBRARIES trtstack)

# Without the llguidance package, the soak has no grammars and says so.
if(Python_Interpreter_FOUND)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import sysconfig; print(end=sysconfig.get_path('platlib'))"
    OUTPUT_VARIABLE packages)
endif()
target_compile_definitions(soak_test PRIVATE
  LLGUIDANCE_FOLDER="${packages}/llguidance"
  STORED_ENGINES="${PROJECT_SOURCE_DIR}/tests/compatibility/version-1")
