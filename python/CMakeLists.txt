# The Python package's extension, for the wheel and for the tests. It uses the stable ABI of Python 3.9.

set(Python_FIND_UNVERSIONED_NAMES FIRST)
find_package(Python 3.9 REQUIRED COMPONENTS Interpreter Development.SABIModule)

file(GLOB cython_sources CONFIGURE_DEPENDS gpuarena/*.pyx gpuarena/*.pxd gpuarena/*.pxi)
if(NOT SKBUILD)
  set(with_cython "${CMAKE_COMMAND}" -E env "PYTHONPATH=${GPUARENA_PYTHON_TOOL}")
endif()
add_custom_command(OUTPUT _native.c
  COMMAND ${with_cython} "${Python_EXECUTABLE}" -m cython -I "${CMAKE_CURRENT_SOURCE_DIR}"
    "${CMAKE_CURRENT_SOURCE_DIR}/gpuarena/_native.pyx" -o _native.c
  DEPENDS ${cython_sources} VERBATIM)
Python_add_library(gpuarena_python MODULE USE_SABI 3.9 WITH_SOABI "${CMAKE_CURRENT_BINARY_DIR}/_native.c")
target_link_libraries(gpuarena_python PRIVATE gpuarena::gpuarena)
target_link_options(gpuarena_python PRIVATE ${GPUARENA_LINK_FLAGS})
# The code only passes calls on, and higher levels triple the time to compile it.
target_compile_options(gpuarena_python PRIVATE -O1)
set_target_properties(gpuarena_python PROPERTIES OUTPUT_NAME _native INSTALL_RPATH "$ORIGIN/lib")

if(SKBUILD)
  install(TARGETS gpuarena_python LIBRARY DESTINATION .)
  # A wheel holds no links, and a process must load only one copy of the library. So the file is named by its SONAME,
  # and a linker script stands for the link by which `-lgpuarena` finds it.
  set_property(TARGET gpuarena PROPERTY VERSION)
  install(CODE [[
    set(link "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/lib/libgpuarena.so")
    file(REMOVE "${link}")
    file(WRITE "${link}" "INPUT(libgpuarena.so.0)\n")
  ]])
  return()
endif()

# python/gpuarena of the build tree and of the bundle is laid out as in the wheel, with links for the prefix's folders.
set(package "${CMAKE_CURRENT_BINARY_DIR}/gpuarena")
set_target_properties(gpuarena_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")
file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.py *.cpp *.hpp)
foreach(file IN LISTS files)
  configure_file(${file} ${file} COPYONLY)
  cmake_path(GET file PARENT_PATH folder)
  install(FILES ${file} DESTINATION python/${folder} COMPONENT bundle EXCLUDE_FROM_ALL)
endforeach()
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/include" "${PROJECT_BINARY_DIR}/include" SYMBOLIC)
foreach(folder bin lib include)
  file(CREATE_LINK ../../${folder} "${package}/${folder}" SYMBOLIC)
  install(FILES "${package}/${folder}" DESTINATION python/gpuarena COMPONENT bundle EXCLUDE_FROM_ALL)
endforeach()
install(TARGETS gpuarena_python LIBRARY DESTINATION python/gpuarena COMPONENT bundle EXCLUDE_FROM_ALL)
install(DIRECTORY "${GPUARENA_PYTHON_TOOL}/wrapt" DESTINATION python COMPONENT bundle EXCLUDE_FROM_ALL
  FILES_MATCHING PATTERN *.py)
add_dependencies(gpu_bundle gpuarena_python)
