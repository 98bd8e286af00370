if(NOT TARGET gpuarena_preload)
  return()
endif()

# Linked as with -lcuda. The stand-in only lends its names: the loader decides which driver they get.
function(driver_program name)
  gpuarena_program(${name} ${ARGN} BUNDLE LINK standin_cuda)
  target_include_directories(${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  set_target_properties(${name} PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
endfunction()

driver_program(preload_cases contexts.cpp contract.cpp greens.cpp pooling.cpp primaries.cpp LINK harness)
target_compile_definitions(preload_cases PRIVATE CUDA_ENABLE_DEPRECATED)
gpuarena_program(preload_client client.c STANDALONE)
target_include_directories(preload_client SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
add_library(preload_neighbour SHARED neighbour.c)
target_link_libraries(preload_neighbour PRIVATE gpuarena_warnings dl)
add_library(preload_constructor MODULE constructor.c)
target_link_libraries(preload_constructor PRIVATE gpuarena_warnings)
add_dependencies(preload_cases preload_constructor)
add_dependencies(preload_client preload_neighbour standin_cuda gpuarena_preload gpuarena_command)

gpuarena_test(preload.process
  "python3 '${CMAKE_CURRENT_SOURCE_DIR}/preload_process.py' $PWD/standin/cuda '${CMAKE_C_COMPILER}'")
gpuarena_test(preload.absent "LD_LIBRARY_PATH=standin/cuda preload_cases 'contract*' 'alone*'")
foreach(driver cuda cuda-11.4)
  set(run "LD_LIBRARY_PATH=standin/${driver} gpuarena run")
  gpuarena_test(preload.${driver}.pages "${run} preload_cases 'contract*' 'alone*' 'pooling*' 'pages*'")
  gpuarena_test(preload.${driver}.whole
    "${run} --whole-blocks preload_cases 'contract*' 'alone*' 'pooling*' 'whole*'")
endforeach()
gpuarena_test(preload.slabs "LD_LIBRARY_PATH=standin/cuda gpuarena run --pages slabs preload_cases 'contract*' 'alone*'")

# On a GPU. nvcc's default is the static runtime, so that is the default here.
gpuarena_program(preload_runtime_cases runtime.cpp ../gpu/kernels.cu STATIC_RUNTIME LINK harness)
gpuarena_program(preload_loop_static programs/loop.cpp CUDA STATIC_RUNTIME STANDALONE)
gpuarena_program(preload_loop_shared programs/loop.cpp CUDA STANDALONE)
driver_program(preload_loop_driver programs/loop.cpp STANDALONE)
target_compile_definitions(preload_loop_driver PRIVATE DRIVER_API)
gpuarena_program(preload_sort programs/sort.cu STATIC_RUNTIME STANDALONE)
gpuarena_program(preload_memory programs/memory.cpp CUDA STATIC_RUNTIME STANDALONE)
gpuarena_program(preload_libraries programs/libraries.cpp CUDA STATIC_RUNTIME STANDALONE)
gpuarena_script(preload_compare.py programs/preload_framework.py)

foreach(scenario loops libraries fill turns exchange contract)
  gpuarena_test(${scenario} "python3 bin/preload_compare.py ${scenario}" SUITE preload TIMEOUT 60)
endforeach()
gpuarena_test(contexts "gpuarena run -- preload_cases 'pages_across_contexts*'" SUITE preload BUNDLE_ONLY)
