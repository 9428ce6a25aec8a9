kimid_room(test_support USES kimid_base PkgConfig::CRITERION)
kimid_subfolders()
