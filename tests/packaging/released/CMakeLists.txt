# The examples and the C and C++ tests of the release whose source is in RELEASE, built against any package.
# `run` in this folder says how it is used.
cmake_minimum_required(VERSION 4.0)
project(released C CXX CUDA)
enable_testing()

# No program knows where its library was, so the test alone chooses one.
set(CMAKE_SKIP_BUILD_RPATH ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Werror>")

foreach(example cycles_render o2_frames replay rmm_containers sparse_grid thrust_sort)
  add_subdirectory("${RELEASE}/examples-cpp/${example}" ${example})
endforeach()
add_test(NAME replay COMMAND replay "${RELEASE}/samples/array_analytics.csv")
add_test(NAME o2_frames COMMAND o2_frames_on_cpu)
add_test(NAME thrust_sort COMMAND thrust_sort_on_cpu)

find_package(gpuarena REQUIRED)
include_directories("${RELEASE}/tests")
link_libraries(gpuarena::gpuarena pthread dl)
add_library(harness STATIC "${RELEASE}/tests/harness/cases.cpp")

# released_test(<name> <source in tests/>... [EXCEPT <case>])
function(released_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" EXCEPT "")
  list(TRANSFORM arg_UNPARSED_ARGUMENTS PREPEND "${RELEASE}/tests/")
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE harness)
  add_test(NAME ${name} COMMAND bash -c
    "bin/${name} --options backend=host --timeout 120 $(bin/${name} --list | grep -vx '${arg_EXCEPT}')")
endfunction()

add_executable(whole_life "${RELEASE}/tests/conformance/clients/whole_life.c")
add_test(NAME whole_life COMMAND whole_life)

# The two exceptions check choices that no release promises: which address a block gets, and which call takes a fence.
file(GLOB conformance RELATIVE "${RELEASE}/tests" "${RELEASE}/tests/conformance/*.cpp")
released_test(conformance ${conformance} EXCEPT a_late_free_spares_the_block_that_took_its_address)
released_test(fallback fallback/bytes.cpp fallback/cycles.cpp)
released_test(inspect inspect/checks.cpp inspect/holders.cpp conformance/backend.cpp)
released_test(device_heap device_heap/service.cpp EXCEPT a_kernel_gets_what_the_pool_freed_before_its_launch)
released_test(adapter_core adapters/core.cpp)
released_test(adapter_o2 adapters/o2.cpp)
released_test(adapter_tensorflow adapters/tensorflow.cpp adapters/tensorflow_no_exceptions.cpp)
