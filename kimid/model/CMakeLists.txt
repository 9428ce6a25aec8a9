pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
kimid_room(kimid_model USES kimid_kernels kimid_image PkgConfig::JANSSON)
