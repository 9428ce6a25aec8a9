kimid_kernel_sources(PLAIN matmul.c mlp.c scalar.c work.c SIMD floats.c integers.c rows.c)
