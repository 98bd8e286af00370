file(CONFIGURE OUTPUT empty.c CONTENT "int stands_in_for_mpi;\n")
add_library(standin_mpi SHARED "${CMAKE_CURRENT_BINARY_DIR}/empty.c")
set_target_properties(standin_mpi PROPERTIES
  OUTPUT_NAME mpi SOVERSION 40 LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/standin/mpi")
gpuarena_program(cluster_advice advice.cpp LINK harness)
target_compile_options(cluster_advice PRIVATE -O0)
add_dependencies(cluster_advice standin_mpi)
gpuarena_test(cluster.advice "export LD_LIBRARY_PATH=$PWD/standin/cuda:$PWD/standin/mpi && cluster_advice && \
GPUARENA_OPTIONS=whole_blocks=false LD_PRELOAD=$PWD/lib/libgpuarena_preload.so cluster_advice 'under_the_preload*'")

gpuarena_program(cluster_nccl nccl.cpp CUDA)

# NCCL comes from the loader's path, or else from the package that PyTorch installs.
set(nccl "NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0 \
LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$(python3 -c 'print(__import__(\"site\").getsitepackages()[0])')/nvidia/nccl/lib")
gpuarena_test(linked "${nccl} cluster_nccl backend=cuda" SUITE nccl BUNDLE_ONLY)
gpuarena_test(slabs "${nccl} cluster_nccl pages=slabs" SUITE nccl BUNDLE_ONLY)
gpuarena_test(preloaded "${nccl} gpuarena run -- cluster_nccl plain" SUITE nccl BUNDLE_ONLY)

# `make mpi` fetches Open MPI and sets this. In the bundle, MPI_PREFIX names the same release on the GPU's machine.
if(NOT GPUARENA_MPI)
  return()
endif()
gpuarena_program(cluster_mpi mpi.cpp CUDA LINK "${GPUARENA_MPI}/lib/libmpi.so")
target_include_directories(cluster_mpi SYSTEM PRIVATE "${GPUARENA_MPI}/include")
target_link_options(cluster_mpi PRIVATE LINKER:--allow-shlib-undefined)
gpuarena_script(two-ranks)
foreach(layer ucx ob1)
  gpuarena_test(mpi_on.host.${layer} "MPI_PREFIX='${GPUARENA_MPI}' two-ranks ${layer} cluster_mpi backend=host 60")
  gpuarena_test(${layer}.linked "two-ranks ${layer} cluster_mpi pages=slabs 200" SUITE mpi BUNDLE_ONLY)
  gpuarena_test(${layer}.preloaded "two-ranks ${layer} gpuarena run -- cluster_mpi plain 200" SUITE mpi BUNDLE_ONLY)
  set(pooled "two-ranks ${layer} env GPUARENA_OPTIONS=whole_blocks=false gpuarena run -- cluster_mpi")
  gpuarena_test(${layer}.pooled "${pooled} plain 120" SUITE mpi BUNDLE_ONLY)
  gpuarena_test(${layer}.default_pool "${pooled} default 120" SUITE mpi BUNDLE_ONLY)
endforeach()
