kimid_room(kimid_json USES kimid_base)
