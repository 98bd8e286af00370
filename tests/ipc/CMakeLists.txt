gpuarena_program(ipc blocks.cpp lifetimes.cpp processes.cpp refusals.cpp rounds.cpp ../conformance/backend.cpp
  BUNDLE LINK harness)
# Unoptimised, the cases compile in a third of the time. Only the loops over bytes have to be quick.
set_source_files_properties(blocks.cpp lifetimes.cpp refusals.cpp rounds.cpp ../conformance/backend.cpp
  PROPERTIES COMPILE_OPTIONS -O0)

set(standin LD_LIBRARY_PATH=$PWD/standin/cuda)
gpuarena_test(ipc_on.host "ipc --options backend=host --soak 1")
gpuarena_test(ipc_on.cuda "${standin} ipc --options backend=cuda --soak 1")
gpuarena_test(ipc_on.cuda_slabs "${standin} ipc --options backend=cuda,pages=slabs --soak 1")
gpuarena_test(ipc_on.rocm "LD_LIBRARY_PATH=$PWD/standin/rocm-6 ipc --options backend=hip 'memory_that_is_private*'")

gpuarena_test(virtual "ipc --options backend=cuda --jobs 6 --soak 5" SUITE ipc TIMEOUT 120 BUNDLE_ONLY)
gpuarena_test(slabs "ipc --options backend=cuda,pages=slabs --jobs 6 --soak 5" SUITE ipc_slabs TIMEOUT 120 BUNDLE_ONLY)
gpuarena_test(rounds "ipc --options backend=cuda --jobs 4 --soak 100 'soak*'" SUITE ipc_soak TIMEOUT 200 BUNDLE_ONLY)
