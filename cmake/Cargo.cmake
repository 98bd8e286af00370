# Builds Rust with cargo and links it with CMake. cargo makes only static archives: rustc cannot be given a version
# script that every linker honours.

find_program(GPUARENA_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
if(NOT GPUARENA_CARGO)
  message(FATAL_ERROR "Building gpuarena needs cargo. Install Rust, or use a binary archive with find_package.")
endif()
set(GPUARENA_CARGO_PROFILE release CACHE STRING "cargo's profile, whatever the build type: release or dev")
set(GPUARENA_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where cargo builds")
set(GPUARENA_OLD_GLIBC "" CACHE PATH "A conda environment with the sysroot and libgcc to link against")

# --sysroot alone is not enough: some compilers search the machine's own folders first.
set(GPUARENA_LINK_FLAGS "")
if(GPUARENA_OLD_GLIBC)
  set(sysroot "${GPUARENA_OLD_GLIBC}/${CMAKE_SYSTEM_PROCESSOR}-conda-linux-gnu/sysroot")
  set(GPUARENA_LINK_FLAGS "--sysroot=${sysroot}" "-B${sysroot}/usr/lib64" "-L${sysroot}/usr/lib64"
    "-L${GPUARENA_OLD_GLIBC}/lib" "-Wl,-rpath-link,${sysroot}/lib64")
endif()

set(GPUARENA_CARGO_FLAGS --locked --target-dir "${GPUARENA_CARGO_TARGET_DIR}")
string(REGEX REPLACE "^dev$" debug GPUARENA_CARGO_OUTPUT "${GPUARENA_CARGO_PROFILE}")
if(CMAKE_SYSTEM_PROCESSOR AND NOT CMAKE_SYSTEM_PROCESSOR STREQUAL CMAKE_HOST_SYSTEM_PROCESSOR)
  set(GPUARENA_RUST_TARGET ${CMAKE_SYSTEM_PROCESSOR}-unknown-linux-gnu CACHE STRING "The target that cargo builds for")
  list(APPEND GPUARENA_CARGO_FLAGS --target ${GPUARENA_RUST_TARGET}
    --config "target.${GPUARENA_RUST_TARGET}.linker='${CMAKE_C_COMPILER}'")
  string(PREPEND GPUARENA_CARGO_OUTPUT "${GPUARENA_RUST_TARGET}/")
  if(CMAKE_SYSROOT)
    list(APPEND GPUARENA_LINK_FLAGS "--sysroot=${CMAKE_SYSROOT}")
  endif()
endif()
string(PREPEND GPUARENA_CARGO_OUTPUT "${GPUARENA_CARGO_TARGET_DIR}/")
# What Rust's standard library needs of a glibc older than 2.34.
set(GPUARENA_SYSTEM_LIBRARIES pthread dl m rt util)

# cargo alone knows what is stale, so it always runs. It does not inherit make's job slots, and warns if told of them.
set(GPUARENA_RUN_CARGO "${CMAKE_COMMAND}" -E env --unset=MAKEFLAGS --unset=MFLAGS "${GPUARENA_CARGO}")

# cargo locks its folder, and a target that waited for that lock would keep a job slot idle. So they take turns.
function(gpuarena_take_turn target)
  get_property(earlier GLOBAL PROPERTY GPUARENA_LAST_CARGO_TARGET)
  if(earlier)
    add_dependencies(${target} ${earlier})
  endif()
  set_property(GLOBAL PROPERTY GPUARENA_LAST_CARGO_TARGET ${target})
endfunction()

# gpuarena_cargo_archive(<target> PACKAGE <package>): the package's library as a static archive, for the two below.
function(gpuarena_cargo_archive target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" PACKAGE "")
  string(REPLACE - _ crate ${arg_PACKAGE})
  set(archive "${CMAKE_CURRENT_BINARY_DIR}/lib${target}.a")
  # Naming the crate type here and not in Cargo.toml keeps LTO, which cargo drops beside an rlib.
  add_custom_target(${target}
    COMMAND ${GPUARENA_RUN_CARGO} rustc ${GPUARENA_CARGO_FLAGS} --profile ${GPUARENA_CARGO_PROFILE}
      --package ${arg_PACKAGE} --lib --crate-type staticlib
    COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${GPUARENA_CARGO_OUTPUT}/lib${crate}.a" "${archive}"
    BYPRODUCTS "${archive}" WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" USES_TERMINAL VERBATIM)
  set_target_properties(${target} PROPERTIES GPUARENA_ARCHIVE "${archive}")
  gpuarena_take_turn(${target})
endfunction()

# gpuarena_shared_library(<target> ARCHIVE <archive target> VERSION_SCRIPT <file>)
function(gpuarena_shared_library target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "ARCHIVE;VERSION_SCRIPT" "")
  get_target_property(archive ${arg_ARCHIVE} GPUARENA_ARCHIVE)
  # CMake refuses a library with no source.
  set(source "${CMAKE_CURRENT_BINARY_DIR}/${target}_empty.c")
  file(CONFIGURE OUTPUT "${source}" CONTENT "typedef int gpuarena_empty;\n")
  add_library(${target} SHARED "${source}")
  add_dependencies(${target} ${arg_ARCHIVE})
  target_link_libraries(${target} PRIVATE
    -Wl,--whole-archive "${archive}" -Wl,--no-whole-archive -Wl,--as-needed ${GPUARENA_SYSTEM_LIBRARIES})
  # nodelete: thread-exit and process-exit handlers must outlive a dlclose.
  target_link_options(${target} PRIVATE ${GPUARENA_LINK_FLAGS} "LINKER:--version-script=${arg_VERSION_SCRIPT}"
    LINKER:--gc-sections,-Bsymbolic-functions,-z,nodelete,-z,relro,-z,now,-z,noexecstack)
  set_target_properties(${target} PROPERTIES LINK_DEPENDS "${arg_VERSION_SCRIPT}" INSTALL_RPATH "$ORIGIN")
endfunction()

# gpuarena_static_library(<target> ARCHIVE <archive target> EXPORTS <pattern>)
# One object in which all else is local, since Rust's runtime would collide with that of another Rust archive.
function(gpuarena_static_library target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "ARCHIVE;EXPORTS" "")
  get_target_property(archive ${arg_ARCHIVE} GPUARENA_ARCHIVE)
  set(object "${CMAKE_CURRENT_BINARY_DIR}/${target}.o")
  # Section groups are dissolved, or the final link could discard ours for a namesake that our local symbols miss.
  add_custom_command(OUTPUT "${object}"
    COMMAND "${CMAKE_LINKER}" -r --force-group-allocation --whole-archive "${archive}" -o "${object}"
    COMMAND "${CMAKE_OBJCOPY}" --wildcard "--keep-global-symbol=${arg_EXPORTS}" --strip-debug
      --remove-section=.llvmbc --remove-section=.llvmcmd --remove-section=.llvm_addrsig "${object}"
    DEPENDS "${archive}" ${arg_ARCHIVE} VERBATIM)
  add_library(${target} STATIC "${object}")
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE C)
  target_link_libraries(${target} INTERFACE ${GPUARENA_SYSTEM_LIBRARIES})
endfunction()

# gpuarena_cargo_program(<target> PACKAGE <package> PROGRAM <binary>): built into bin/ and installed.
function(gpuarena_cargo_program target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "PACKAGE;PROGRAM" "")
  set(program "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${arg_PROGRAM}")
  list(TRANSFORM GPUARENA_LINK_FLAGS PREPEND -Clink-arg= OUTPUT_VARIABLE link_flags)
  add_custom_target(${target} ALL
    COMMAND ${GPUARENA_RUN_CARGO} rustc ${GPUARENA_CARGO_FLAGS} --profile ${GPUARENA_CARGO_PROFILE}
      --package ${arg_PACKAGE} --bin ${arg_PROGRAM} -- ${link_flags}
    COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${GPUARENA_CARGO_OUTPUT}/${arg_PROGRAM}" "${program}"
    BYPRODUCTS "${program}" WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" USES_TERMINAL VERBATIM)
  gpuarena_take_turn(${target})
  if(GPUARENA_INSTALL)
    install(PROGRAMS "${program}" TYPE BIN COMPONENT runtime)
  endif()
endfunction()
