pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)
add_compile_definitions(FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
kimid_subfolders()
