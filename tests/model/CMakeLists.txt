kimid_tests(model USES test_tiny_model)
