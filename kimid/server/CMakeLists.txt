pkg_check_modules(ZMQ REQUIRED IMPORTED_TARGET libzmq)
kimid_room(kimid_server USES kimid_request kimid_load PkgConfig::ZMQ)
