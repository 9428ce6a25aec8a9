kimid_tests(kernels USES kimid_kernels)
kimid_tests(kernels_simde USES kimid_kernels_simde)
