# GLOBAL, so that every room that speaks the protocol links the same ones.
pkg_search_module(MSGPACK REQUIRED IMPORTED_TARGET GLOBAL msgpack-c msgpack)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET GLOBAL jansson)
kimid_room(kimid_ipc USES kimid_base PkgConfig::MSGPACK PkgConfig::JANSSON)
kimid_subfolders()
