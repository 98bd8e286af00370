gpuarena_program(bench_vector vector.cpp CUDA LINK rmm_26.10)
gpuarena_test(vector bench_vector SUITE bench BUNDLE_ONLY)
