kimid_subfolders()
add_executable(kimid main.c daemon.c options.c)
target_link_libraries(kimid PRIVATE kimid_server)
