# Someone else's project, which takes gpuarena in the way that WAY names.
cmake_minimum_required(VERSION 3.22...3.31)
project(consumer C)

if(WAY STREQUAL find_package)
  find_package(gpuarena 0.1 REQUIRED)
elseif(WAY STREQUAL add_subdirectory)
  add_subdirectory("${SOURCE}" gpuarena)
elseif(WAY STREQUAL fetch_content)
  include(FetchContent)
  if(SOURCE MATCHES "://")
    FetchContent_Declare(gpuarena GIT_REPOSITORY "${SOURCE}" GIT_TAG main)
  else()
    FetchContent_Declare(gpuarena SOURCE_DIR "${SOURCE}")
  endif()
  FetchContent_MakeAvailable(gpuarena)
endif()

foreach(library gpuarena static)
  add_executable(with_${library} client.c)
  target_compile_options(with_${library} PRIVATE -std=c99 -pedantic -Wall -Wextra -Werror)
  target_link_libraries(with_${library} PRIVATE gpuarena::${library})
endforeach()

# C++ is enabled only after gpuarena, which must not need it. The target raises this project's standard.
if(WAY STREQUAL find_package)
  add_subdirectory(cpp)
endif()
