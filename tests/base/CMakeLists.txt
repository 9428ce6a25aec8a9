kimid_tests(base)
