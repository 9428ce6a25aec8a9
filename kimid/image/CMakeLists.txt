pkg_check_modules(IMAGE REQUIRED IMPORTED_TARGET GLOBAL
                  spng libturbojpeg libwebp libwebpdemux libgif libexif jansson libsodium)
kimid_room(kimid_image USES kimid_base PkgConfig::IMAGE)
