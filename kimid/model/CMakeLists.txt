pkg_check_modules(MODEL REQUIRED IMPORTED_TARGET jansson libsodium)
kimid_room(kimid_model USES kimid_kernels kimid_image PkgConfig::MODEL)
