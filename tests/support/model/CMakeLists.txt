kimid_room(test_tiny_model USES test_support kimid_load)
