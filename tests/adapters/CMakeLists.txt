# The C++ headers, on the host backend. Unoptimised, since these compile for longer than they run.
set(CMAKE_CXX_FLAGS_RELEASE -O0)

function(adapter_test name)
  gpuarena_program(adapter_${name} ${ARGN})
  target_link_libraries(adapter_${name} PRIVATE harness)
  gpuarena_test(adapters.${name} "GPUARENA_OPTIONS=backend=host adapter_${name}")
endfunction()

adapter_test(core core.cpp containers.cpp)
adapter_test(o2 o2.cpp)

adapter_test(tensorflow tensorflow.cpp tensorflow_no_exceptions.cpp)
set_source_files_properties(tensorflow_no_exceptions.cpp PROPERTIES COMPILE_OPTIONS "-fno-exceptions")

# These also run on the stand-in for the CUDA driver, and on a GPU.
gpuarena_program(adapter_hosts cycles_mixin.cpp hosts.cpp ../gpu/kernels.cu LINK harness)
target_include_directories(adapter_hosts PRIVATE standins)
add_dependencies(adapter_hosts standin_cuda)
gpuarena_test(adapters.hosts_on.host "adapter_hosts --options backend=host")
gpuarena_test(adapters.hosts_on.cuda "STANDIN_DEVICES=4 LD_LIBRARY_PATH=standin/cuda adapter_hosts --options backend=cuda")
gpuarena_test(adapters "adapter_hosts --options backend=cuda --jobs 4 --per-process 3 --timeout 20" SUITE hosts)

add_library(per_thread_half OBJECT stream_mode.cpp)
target_compile_definitions(per_thread_half PRIVATE CUDA_API_PER_THREAD_DEFAULT_STREAM)
target_link_libraries(per_thread_half PRIVATE gpuarena::gpuarena gpuarena_warnings)
adapter_test(stream_mode stream_mode.cpp LINK per_thread_half)

adapter_test(cccl cccl.cpp LINK CUDA::cudart)
target_compile_definitions(adapter_cccl PRIVATE
  THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)

adapter_test(rmm_23.02 rmm_23.cpp)
target_include_directories(adapter_rmm_23.02 PRIVATE rmm-23.02)
adapter_test(rmm_24.12 rmm.cpp LINK rmm_24.12)
adapter_test(rmm_25.12 rmm.cpp LINK rmm_25.12 CUDA::cudart)
adapter_test(rmm_26.10 rmm.cpp CUDA LINK rmm_26.10)
gpuarena_test(rmm "adapter_rmm_26.10 'the_page*'" SUITE docs BUNDLE_ONLY)
gpuarena_test(adapters.rmm_at_exit "HOLD_UNTIL_EXIT=1 adapter_rmm_26.10 --list")
