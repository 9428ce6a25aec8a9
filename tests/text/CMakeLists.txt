kimid_tests(text USES kimid_text)
