# kimid_room(NAME [USES library...]): a static library of the current folder's C files.
function(kimid_room name)
  cmake_parse_arguments(PARSE_ARGV 1 ROOM "" "" USES)
  file(GLOB sources CONFIGURE_DEPENDS *.c)
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC ${ROOM_USES})
endfunction()

# kimid_tests(NAME [USES library...]): one Criterion program of the current folder's C files.
function(kimid_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 TESTS "" "" USES)
  file(GLOB sources CONFIGURE_DEPENDS *.c)
  add_executable(test_${name} ${sources})
  target_link_libraries(test_${name} PRIVATE test_support ${TESTS_USES})
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND test_${name})
  # Criterion exits 0 after a leak report, and when no test ran. It leaks itself if tests have unequal timeouts.
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 ENVIRONMENT ASAN_OPTIONS=abort_on_error=1
                                          FAIL_REGULAR_EXPRESSION "Tested: 0 ;Sanitizer")
endfunction()

# Adds every subfolder that has a CMakeLists.txt.
function(kimid_subfolders)
  file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
  foreach(list IN LISTS lists)
    cmake_path(GET list PARENT_PATH folder)
    add_subdirectory(${folder})
  endforeach()
endfunction()
