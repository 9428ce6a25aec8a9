file(GLOB sources CONFIGURE_DEPENDS *.c)
kimid_kernel_sources(PLAIN ${sources})
kimid_subfolders()
