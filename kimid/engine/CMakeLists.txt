kimid_room(kimid_engine USES kimid_session)
