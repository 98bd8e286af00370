if(NOT TARGET gpuarena_preload)
  return()
endif()

# Linked as with -lcuda. The stand-in only lends its names: the loader decides which driver they get.
function(driver_program name)
  gpuarena_program(${name} ${ARGN} LINK standin_cuda)
  target_include_directories(${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  set_target_properties(${name} PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
endfunction()

driver_program(preload_cases
  contexts.cpp contract.cpp copies.cpp greens.cpp host_functions.cpp legacy_ipc.cpp linked.cpp pooling.cpp
  primaries.cpp stream_ordered.cpp waits.cpp BUNDLE LINK harness)
target_compile_definitions(preload_cases PRIVATE CUDA_ENABLE_DEPRECATED DRIVER_API)
add_library(preload_replacements SHARED replacements.c)
target_link_libraries(preload_replacements PRIVATE gpuarena_warnings dl)
driver_program(preload_replaced_cases calls.cpp captures.cpp refusals.cpp retries.cpp LINK harness preload_replacements)
target_compile_definitions(preload_replaced_cases PRIVATE CUDA_ENABLE_DEPRECATED)
set_target_properties(preload_replaced_cases PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
gpuarena_program(preload_client client.c STANDALONE)
target_include_directories(preload_client SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
add_library(preload_neighbour SHARED neighbour.c)
target_link_libraries(preload_neighbour PRIVATE gpuarena_warnings dl)
add_library(preload_quota SHARED quota.c)
target_link_libraries(preload_quota PRIVATE gpuarena_warnings dl -Wl,--no-as-needed standin_cuda)
target_include_directories(preload_quota SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
add_library(preload_constructor MODULE constructor.c)
target_link_libraries(preload_constructor PRIVATE gpuarena_warnings)
add_library(preload_ucm SHARED ucm.c)
target_link_libraries(preload_ucm PRIVATE gpuarena_warnings dl)
set_target_properties(preload_ucm PROPERTIES
  OUTPUT_NAME ucm SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/standin/ucx")
add_dependencies(preload_cases preload_constructor preload_ucm)
add_dependencies(preload_client preload_neighbour preload_quota standin_cuda gpuarena_preload gpuarena_command)

gpuarena_test(preload.process
  "python3 '${CMAKE_CURRENT_SOURCE_DIR}/preload_process.py' $PWD/standin/cuda '${CMAKE_C_COMPILER}'")
gpuarena_test(preload.absent "LD_LIBRARY_PATH=standin/cuda preload_cases 'contract*' 'alone*' 'host*'")
foreach(driver cuda cuda-11.4)
  set(run "LD_LIBRARY_PATH=standin/${driver} gpuarena run")
  gpuarena_test(preload.${driver}.pages "${run} preload_cases 'contract*' 'alone*' 'host*' 'pooling*' 'pages*'"
    TIMEOUT 120)
  gpuarena_test(preload.${driver}.whole
    "${run} --whole-blocks preload_cases 'contract*' 'alone*' 'host*' 'pooling*' 'whole*'")
endforeach()
set(run "LD_LIBRARY_PATH=standin/cuda gpuarena run")
gpuarena_test(preload.slabs "${run} --pages slabs preload_cases 'contract*' 'alone*' 'host*'")
gpuarena_test(preload.replaced.pages "${run} preload_replaced_cases")
gpuarena_test(preload.replaced.whole "${run} --whole-blocks preload_replaced_cases '[!p]*' 'pooling*'")

# On a GPU. nvcc's default is the static runtime, so that is the default here.
gpuarena_program(preload_runtime_cases host_functions.cpp runtime.cpp ../gpu/kernels.cu STATIC_RUNTIME LINK harness)
gpuarena_program(preload_loop_static programs/loop.cpp CUDA STATIC_RUNTIME STANDALONE)
gpuarena_program(preload_loop_shared programs/loop.cpp CUDA STANDALONE)
driver_program(preload_loop_driver programs/loop.cpp STANDALONE BUNDLE)
target_compile_definitions(preload_loop_driver PRIVATE DRIVER_API)
gpuarena_program(preload_sort programs/sort.cu STATIC_RUNTIME STANDALONE)
gpuarena_program(preload_memory programs/memory.cpp CUDA STATIC_RUNTIME STANDALONE)
gpuarena_program(preload_libraries programs/libraries.cpp CUDA STATIC_RUNTIME STANDALONE)
gpuarena_program(preload_replay programs/replay.cpp "${PROJECT_SOURCE_DIR}/benches/scripts.cpp" CUDA STATIC_RUNTIME STANDALONE)
target_include_directories(preload_replay PRIVATE "${PROJECT_SOURCE_DIR}")
gpuarena_program(preload_rmm programs/rmm.cpp CUDA STANDALONE LINK rmm_26.10)
# Only the bundle needs these two, which are slow to compile.
set_target_properties(preload_replay preload_rmm PROPERTIES EXCLUDE_FROM_ALL ON)
gpuarena_script(preload_compare.py programs/preload_framework.py)

foreach(scenario loops libraries fill turns exchange contract host_functions replay async_clients shared_tensors)
  gpuarena_test(${scenario} "python3 bin/preload_compare.py ${scenario}" SUITE preload TIMEOUT 90)
endforeach()
gpuarena_test(whole_waits
  "gpuarena run --whole-blocks -- preload_cases 'whole_blocks_make_way*'" SUITE preload BUNDLE_ONLY)
gpuarena_test(contexts "gpuarena run -- preload_cases 'pages_across_contexts*'" SUITE preload BUNDLE_ONLY)
gpuarena_test(ipc "gpuarena run -- preload_cases 'pages_ipc*'" SUITE preload BUNDLE_ONLY)
gpuarena_test(one_pool
  "gpuarena run -- preload_cases 'pages_of_the_default_pool_serve*' 'pages_of_plain_calls*' 'pages_serve_async*'"
  SUITE preload BUNDLE_ONLY)
