kimid_tests(json USES kimid_json)
