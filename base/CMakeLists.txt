kimid_room(kimid_base USES Threads::Threads m)
kimid_subfolders()
