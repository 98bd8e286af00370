gpuarena_program(gpu_streams captures.cpp contexts.cpp growth.cpp kernels.cu per_thread_build.cpp reuse.cpp soak.cpp
  waits.cpp LINK harness)

gpuarena_test(virtual "gpu_streams --options backend=cuda --jobs 6 --timeout 20" SUITE streams TIMEOUT 120)
gpuarena_test(slabs "gpu_streams --options backend=cuda,pages=slabs,host_pages=slabs --jobs 4 --per-process 7 --timeout 20 --soak 1"
  SUITE streams TIMEOUT 120)
# SOAK_SECONDS is read when the test runs.
gpuarena_test(all "gpu_streams --options backend=cuda --soak \${SOAK_SECONDS:-180} 'soak*'"
  SUITE soak TIMEOUT 86400 BUNDLE_ONLY)
gpuarena_test(spills "gpu_streams --options backend=cuda --soak \${SPILL_SOAK_SECONDS:-20} 'spill_soak*'"
  SUITE soak TIMEOUT 86400 BUNDLE_ONLY)
