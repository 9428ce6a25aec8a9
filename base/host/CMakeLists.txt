kimid_room(kimid_host USES kimid_base)
