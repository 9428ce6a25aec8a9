kimid_kernel_sources(PLAIN matmul.c mlp.c scalar.c work.c SIMD rows.c)
