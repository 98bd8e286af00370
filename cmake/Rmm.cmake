# The RMM releases that make fetched, as the targets rmm_24.12, rmm_25.12 and rmm_26.10.

set(GPUARENA_TOOLS "${PROJECT_SOURCE_DIR}/.tools" CACHE PATH "The folder that `make configure` fetched into")

function(gpuarena_import_rmm release)
  set(root "${GPUARENA_TOOLS}/rmm-${release}")
  if(NOT EXISTS "${root}")
    message(FATAL_ERROR "The tests need RMM ${release} in ${root}: run `make configure`")
  endif()
  file(GLOB libraries "${root}/librmm/lib64/librmm.so" "${root}/rapids_logger/lib64/librapids_logger.so")
  # RMM needs its own copy of CCCL, which must come before the toolkit's.
  file(GLOB folders "${root}/librmm/include" "${root}/librmm/include/rapids" "${root}/rapids_logger/include")
  add_library(rmm_${release} INTERFACE IMPORTED)
  target_include_directories(rmm_${release} INTERFACE ${folders})
  target_link_libraries(rmm_${release} INTERFACE ${libraries})
  if(release VERSION_LESS 26.06)
    target_compile_definitions(rmm_${release} INTERFACE LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)
  else()
    target_compile_features(rmm_${release} INTERFACE cxx_std_20 cuda_std_20)
  endif()
endfunction()

foreach(release 24.12 25.12 26.10)
  gpuarena_import_rmm(${release})
endforeach()

# 24.12 predates CUDA 13, so it comes with the headers and runtime of CUDA 12.
set(root "${GPUARENA_TOOLS}/rmm-24.12")
target_include_directories(rmm_24.12 INTERFACE
  "${root}/librmm/include/rapids/libcudacxx" "${root}/nvidia/cuda_runtime/include" "${root}/nvidia/cuda_nvcc/include")
target_link_libraries(rmm_24.12 INTERFACE "${root}/nvidia/cuda_runtime/lib/libcudart.so.12")

get_target_property(GPUARENA_RMM_LIBRARIES rmm_26.10 INTERFACE_LINK_LIBRARIES)
