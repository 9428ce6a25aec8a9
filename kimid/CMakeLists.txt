kimid_subfolders()
add_executable(kimid main.c config_file.c daemon.c folders.c options.c supervisor.c)
target_link_libraries(kimid PRIVATE kimid_server)
