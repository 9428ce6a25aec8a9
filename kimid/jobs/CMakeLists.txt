pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
kimid_room(kimid_jobs USES kimid_request kimid_openai PkgConfig::XXHASH)
