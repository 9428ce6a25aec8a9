kimid_subfolders()
