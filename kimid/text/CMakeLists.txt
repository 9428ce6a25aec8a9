pkg_check_modules(SODIUM REQUIRED IMPORTED_TARGET libsodium)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
kimid_room(kimid_text USES kimid_json PkgConfig::SODIUM PkgConfig::XXHASH)
# Lets the compiler turn the selects in these loops into vector code. No result changes.
set_source_files_properties(logits.c PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
