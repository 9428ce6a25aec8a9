kimid_tests(kernels USES kimid_kernels)
kimid_tests(kernels_simde USES kimid_kernels_simde)
set_property(TEST kernels_simde APPEND PROPERTY ENVIRONMENT CRITERION_TEST_PATTERN=*avx512)
