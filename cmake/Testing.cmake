# What the CMakeLists.txt files under tests/ and benches/ build with.
#
# The build tree and the GPU bundle have the same layout (bin/, lib/, traces/), and a test runs in the root of either
# with bin/ on its PATH, so one command line serves both. Exit status 77 means skipped.

set(CMAKE_CUDA_ARCHITECTURES 90 CACHE STRING "GPUs to compile for; newer ones compile the embedded PTX")
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CXX CUDA)
find_package(CUDAToolkit REQUIRED)
# CMake assumes that the loader searches the folders that nvcc does.
set(CMAKE_BUILD_RPATH "${CUDAToolkit_LIBRARY_DIR}")
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 17)
endforeach()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_FLAGS_RELEASE -O2)

include("${CMAKE_CURRENT_LIST_DIR}/Rmm.cmake")

add_library(gpuarena_warnings INTERFACE)
target_compile_options(gpuarena_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Werror>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra,-Werror;-Werror=all-warnings>")

# Any program may include the snippets of the docs. snippets.py says how they are named.
file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/docs/*.md" "${PROJECT_SOURCE_DIR}/README.md")
set(GPUARENA_SNIPPETS "${CMAKE_CURRENT_LIST_DIR}/snippets.py")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages} "${GPUARENA_SNIPPETS}")
execute_process(COMMAND python3 "${GPUARENA_SNIPPETS}" "${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}/snippets"
  COMMAND_ERROR_IS_FATAL ANY)

add_custom_target(gpu_bundle)
file(GLOB samples CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/samples/*.csv")
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/traces")
file(COPY ${samples} DESTINATION "${PROJECT_BINARY_DIR}/traces")

# gpuarena_add_folders(<optimisation> <pattern>...): adds the folder of each CMakeLists.txt that matches.
function(gpuarena_add_folders optimisation)
  set(CMAKE_CXX_FLAGS_RELEASE ${optimisation})
  set(CMAKE_CUDA_FLAGS_RELEASE ${optimisation})
  file(GLOB lists CONFIGURE_DEPENDS ${ARGN})
  foreach(list IN LISTS lists)
    cmake_path(GET list PARENT_PATH folder)
    add_subdirectory("${folder}")
  endforeach()
endfunction()

# gpuarena_bundle(<target>...): puts programs and shared libraries into the bundle.
function(gpuarena_bundle)
  set_target_properties(${ARGN} PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
  install(TARGETS ${ARGN}
    RUNTIME DESTINATION bin COMPONENT bundle EXCLUDE_FROM_ALL
    LIBRARY DESTINATION lib COMPONENT bundle EXCLUDE_FROM_ALL)
  add_dependencies(gpu_bundle ${ARGN})
endfunction()

# gpuarena_keep_symbols(<target>...): the bundle gets these unstripped, because their tests read their call stacks.
function(gpuarena_keep_symbols)
  install(TARGETS ${ARGN}
    RUNTIME DESTINATION bin COMPONENT unstripped EXCLUDE_FROM_ALL
    LIBRARY DESTINATION lib COMPONENT unstripped EXCLUDE_FROM_ALL)
endfunction()

# gpuarena_program(<name> <source>... [CUDA] [STATIC_RUNTIME] [STANDALONE] [BUNDLE] [LINK <library>...])
# A program in bin/, linked to gpuarena unless STANDALONE. With a .cu source or CUDA it also gets the CUDA runtime
# and goes into the bundle. Code without kernels compiles several times faster as .cpp with CUDA.
function(gpuarena_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "CUDA;STATIC_RUNTIME;STANDALONE;BUNDLE" "" LINK)
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/tests" "${PROJECT_BINARY_DIR}/snippets")
  target_link_libraries(${name} PRIVATE gpuarena_warnings ${arg_LINK} pthread dl)
  if(NOT arg_STANDALONE)
    target_link_libraries(${name} PRIVATE gpuarena::gpuarena)
  endif()
  if(arg_CUDA OR arg_UNPARSED_ARGUMENTS MATCHES "\\.cu(;|$)")
    set(arg_BUNDLE ON)
    set_target_properties(${name} PROPERTIES CUDA_RUNTIME_LIBRARY None)
    if(arg_STATIC_RUNTIME)
      target_link_libraries(${name} PRIVATE CUDA::cudart_static)
    else()
      target_link_libraries(${name} PRIVATE CUDA::cudart)
    endif()
  endif()
  if(arg_BUNDLE)
    gpuarena_bundle(${name})
  endif()
endfunction()

# gpuarena_script(<file>...): scripts, or files they read, in bin/ of the build tree and of the bundle.
function(gpuarena_script)
  foreach(script IN LISTS ARGN)
    cmake_path(GET script FILENAME name)
    configure_file("${script}" "${PROJECT_BINARY_DIR}/bin/${name}" COPYONLY)
    install(PROGRAMS "${script}" DESTINATION bin COMPONENT bundle EXCLUDE_FROM_ALL)
  endforeach()
endfunction()

# gpuarena_rust_tests(<name> <argument of cargo test>...): one test binary as bin/<name>, in the bundle only.
function(gpuarena_rust_tests name)
  set(program "${PROJECT_BINARY_DIR}/bin/${name}")
  add_custom_target(${name}
    COMMAND "${PROJECT_SOURCE_DIR}/cmake/bundle/copy-rust-tests" "${program}"
      ${GPUARENA_RUN_CARGO} test ${GPUARENA_CARGO_FLAGS} ${ARGN}
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" VERBATIM)
  install(PROGRAMS "${program}" DESTINATION bin COMPONENT bundle EXCLUDE_FROM_ALL)
  add_dependencies(gpu_bundle ${name})
endfunction()

# gpuarena_rust_example(<name> <argument of cargo build>...): examples/<name>.rs as bin/<name>, in the bundle only.
function(gpuarena_rust_example name)
  add_custom_target(${name} COMMAND ${GPUARENA_RUN_CARGO} build ${GPUARENA_CARGO_FLAGS} --example ${name} ${ARGN}
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" VERBATIM)
  install(PROGRAMS "${GPUARENA_CARGO_TARGET_DIR}/debug/examples/${name}"
    DESTINATION bin COMPONENT bundle EXCLUDE_FROM_ALL)
  add_dependencies(gpu_bundle ${name})
endfunction()

# gpuarena_test(<name> <shell command> [SUITE <suite>] [TIMEOUT <seconds>] [BUNDLE_ONLY])
# A test for ctest and, with a SUITE, for the bundle's `run`, where it is called <suite>.<name>.
function(gpuarena_test name command)
  cmake_parse_arguments(PARSE_ARGV 2 arg BUNDLE_ONLY "SUITE;TIMEOUT" "")
  if(NOT arg_TIMEOUT)
    set(arg_TIMEOUT 60)
  endif()
  if(arg_SUITE)
    set(name ${arg_SUITE}.${name})
    set_property(GLOBAL APPEND_STRING PROPERTY GPUARENA_BUNDLE_TESTS "${name} ${arg_TIMEOUT} ${command}\n")
  endif()
  if(NOT arg_BUNDLE_ONLY)
    add_test(NAME ${name} COMMAND bash -c "${command}" WORKING_DIRECTORY "${PROJECT_BINARY_DIR}")
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT ${arg_TIMEOUT}
      ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin")
  endif()
endfunction()

# Adds what every suite relies on, once all have been declared.
function(gpuarena_finish_bundle)
  get_property(tests GLOBAL PROPERTY GPUARENA_BUNDLE_TESTS)
  file(WRITE "${PROJECT_BINARY_DIR}/tests.txt" "${tests}")
  set(bundle COMPONENT bundle EXCLUDE_FROM_ALL)
  install(FILES "${PROJECT_BINARY_DIR}/tests.txt" DESTINATION . ${bundle})
  install(PROGRAMS "${PROJECT_SOURCE_DIR}/cmake/bundle/run" DESTINATION . ${bundle})
  install(DIRECTORY "${PROJECT_BINARY_DIR}/traces" "${PROJECT_SOURCE_DIR}/include" DESTINATION . ${bundle})
  install(FILES ${GPUARENA_RMM_LIBRARIES} DESTINATION lib ${bundle})
  file(REAL_PATH "${CUDA_cudart_LIBRARY}" runtime)
  install(FILES "${runtime}" DESTINATION lib RENAME libcudart.so.${CUDAToolkit_VERSION_MAJOR} ${bundle})
  foreach(product gpuarena gpuarena_command gpuarena_preload)
    if(TARGET ${product})
      add_dependencies(gpu_bundle ${product})
    endif()
  endforeach()
endfunction()
