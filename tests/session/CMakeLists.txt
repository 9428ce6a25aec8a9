kimid_tests(session USES kimid_session test_tiny_model)
