cmake_minimum_required(VERSION 3.22...3.31)

file(STRINGS Cargo.toml version_line REGEX "^version = \"" LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(gpuarena VERSION ${version} DESCRIPTION "A stream-ordered GPU memory allocator" LANGUAGES C)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Cargo.toml)

option(GPUARENA_BUILD_COMMAND "Build the gpuarena command and the preload library" ${PROJECT_IS_TOP_LEVEL})
option(GPUARENA_BUILD_TESTS "Build the tests and benchmarks, which need nvcc" OFF)
option(GPUARENA_INSTALL "Add install rules" ON)

include(GNUInstallDirs)
include(cmake/Cargo.cmake)

# The build tree is laid out like an installation, so programs find their libraries the same way in both.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

gpuarena_cargo_archive(gpuarena_rust PACKAGE gpuarena)
gpuarena_shared_library(gpuarena ARCHIVE gpuarena_rust VERSION_SCRIPT "${PROJECT_SOURCE_DIR}/cmake/gpuarena.map")
# The ABI only grows, so the SONAME does not follow the version.
set_target_properties(gpuarena PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
gpuarena_static_library(gpuarena_static ARCHIVE gpuarena_rust EXPORTS "gpuarena_*")
set_target_properties(gpuarena_static PROPERTIES OUTPUT_NAME gpuarena EXPORT_NAME static)

foreach(library gpuarena gpuarena_static)
  target_include_directories(${library} INTERFACE
    "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
  # CMake refuses a feature whose language is enabled only in another directory, so each depends on the user's compilers.
  target_compile_features(${library} INTERFACE
    "$<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_17>" "$<$<BOOL:$<CUDA_COMPILER_ID>>:cuda_std_17>")
endforeach()
add_library(gpuarena::gpuarena ALIAS gpuarena)
add_library(gpuarena::static ALIAS gpuarena_static)

if(GPUARENA_BUILD_TESTS)
  enable_testing()
  include(cmake/Testing.cmake)
endif()

if(GPUARENA_BUILD_COMMAND)
  add_subdirectory(preload)
  gpuarena_cargo_program(gpuarena_command PACKAGE gpuarena-cli PROGRAM gpuarena)
endif()

if(GPUARENA_INSTALL)
  include(cmake/Install.cmake)
endif()

if(SKBUILD_PROJECT_NAME STREQUAL gpuarena OR GPUARENA_BUILD_TESTS)
  add_subdirectory(python)
endif()

if(GPUARENA_BUILD_TESTS)
  # Only the benchmarks repay the longer compile.
  gpuarena_add_folders(-O2 benches/CMakeLists.txt benches/*/CMakeLists.txt)
  gpuarena_add_folders(-O1 tests/*/CMakeLists.txt)
  gpuarena_finish_bundle()
endif()
