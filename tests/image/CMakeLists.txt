kimid_tests(image USES kimid_image)
