kimid_tests(store USES kimid_store)
