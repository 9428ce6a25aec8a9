pkg_check_modules(SESSION_HASHES REQUIRED IMPORTED_TARGET libsodium libxxhash)
kimid_room(kimid_session USES kimid_model PkgConfig::SESSION_HASHES)
