# The adapters on a GPU. The cases named o2_* print their figures beside those of cudaMalloc.

gpuarena_program(gpu_frameworks containers.cu o2.cpp range.cpp ../gpu/kernels.cu LINK harness rmm_26.10)
gpuarena_test(adapters "gpu_frameworks --jobs 4 --per-process 3 --timeout 20" SUITE frameworks TIMEOUT 120)

gpuarena_script(torch_and_cupy.py)
gpuarena_test(torch_and_cupy "python3 bin/torch_and_cupy.py lib/libgpuarena.so" SUITE frameworks TIMEOUT 90)

# The packaging tests build the examples against an installation. These copies are built only for the bundle.
function(bundle_example name source arguments)
  gpuarena_program(example_${name} "${PROJECT_SOURCE_DIR}/examples-cpp/${name}/${source}" CUDA ${ARGN})
  set_target_properties(example_${name} PROPERTIES EXCLUDE_FROM_ALL ON)
  gpuarena_test(example_${name} "GPUARENA_OPTIONS=backend=cuda example_${name} ${arguments}"
    SUITE frameworks TIMEOUT 20 BUNDLE_ONLY)
endfunction()

bundle_example(replay replay.cpp traces/array_analytics.csv)
bundle_example(o2_frames o2_frames.cu "")
bundle_example(thrust_sort thrust_sort.cu "")
bundle_example(rmm_containers rmm_containers.cpp "" LINK rmm_26.10)
