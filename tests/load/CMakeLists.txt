kimid_tests(load USES test_tiny_model)
