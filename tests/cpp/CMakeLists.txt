add_subdirectory(runtime)
add_subdirectory(kv_cache)
add_subdirectory(executor)
add_subdirectory(cpu)
