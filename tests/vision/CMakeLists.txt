kimid_tests(vision USES test_tiny_model)
