# The Rust tests that plain `cargo test` ignores, because they need a vendor's headers, a stand-in or a GPU.

string(JOIN " " cargo_test env -u MAKEFLAGS -u MFLAGS "'${GPUARENA_CARGO}'" test --quiet --locked
  "--manifest-path '${PROJECT_SOURCE_DIR}/Cargo.toml' --target-dir '${GPUARENA_CARGO_TARGET_DIR}'")

# The first to run also compiles them. `needs` is a file or folder without which the test is skipped.
function(ignored_tests name needs variables arguments)
  gpuarena_test(${name} "test -e '${needs}' || exit 77; ${variables} ${cargo_test} ${arguments} --ignored --test-threads 1"
    TIMEOUT 600)
  set_tests_properties(${name} PROPERTIES RESOURCE_LOCK cargo)
endfunction()

function(header_test name folder)
  ignored_tests(declarations.${name} "${folder}" "GPUARENA_TEST_HEADERS='${folder}'"
    "--package gpuarena-gpu-sys --lib -- declarations_match_${name}")
  set_tests_properties(declarations.${name} PROPERTIES PASS_REGULAR_EXPRESSION "ok. 1 passed"
    FAIL_REGULAR_EXPRESSION FAILED)
endfunction()

list(GET CUDAToolkit_INCLUDE_DIRS 0 cuda_headers)
header_test(cuda "${cuda_headers}")
header_test(rocm_5 "${GPUARENA_TOOLS}/rocm-5/include")
header_test(rocm_6 "${GPUARENA_TOOLS}/rocm-6/include")
header_test(rocm_7 "${GPUARENA_TOOLS}/rocm-7/include")

# `capabilities` are those that the backend must report there. Naming the workspace shares the build with
# `make test`.
function(standin_test name folder capabilities variables filter)
  set(folder "${PROJECT_BINARY_DIR}/standin/${folder}")
  ignored_tests(drivers.${name} "${folder}"
    "LD_LIBRARY_PATH='${folder}' GPUARENA_TEST_CAPABILITIES=${capabilities} ${variables}"
    "--workspace --test drivers -- ${filter}")
endfunction()

standin_test(cuda cuda stream_ids,context_events,virtual_memory,host_pages "" "--skip hip::")
standin_test(cuda_container cuda stream_ids,context_events,virtual_memory STANDIN_PLAIN_PAGES=1 "--skip hip::")
standin_test(cuda_11.4 cuda-11.4 virtual_memory "" "--skip hip::")
set(hip GPUARENA_OPTIONS=backend=hip)
standin_test(rocm_5 rocm-5 "" ${hip},pages=virtual "--skip cuda::")
standin_test(rocm_6.0 rocm-6.0 "" ${hip} "--skip cuda::")
standin_test(rocm_6 rocm-6 "" ${hip} "--skip cuda::")
standin_test(rocm_6_virtual rocm-6 virtual_memory ${hip},pages=virtual "--skip cuda::")
standin_test(rocm_7 rocm-7 stream_ids ${hip} "--skip cuda::")
standin_test(rocm_7_virtual rocm-7 stream_ids,virtual_memory ${hip},pages=virtual "--skip cuda::")

# tests/conformance runs the suite on the other stand-ins.
foreach(release 6.0 7)
  gpuarena_test(conformance_on.rocm_${release}
    "LD_LIBRARY_PATH=$PWD/standin/rocm-${release} conformance --options backend=hip --jobs 2" TIMEOUT 120)
endforeach()

gpuarena_program(hip_program hip_program.cpp LINK standin_rocm-6)
gpuarena_program(hip_program_per_thread hip_program.cpp LINK standin_rocm-6)
target_compile_definitions(hip_program_per_thread PRIVATE PER_THREAD_BUILD)
gpuarena_test(drivers.hip_program "hip_program && hip_program_per_thread")

gpuarena_rust_tests(driver_tests --package gpuarena --test drivers)
foreach(group contract:: gpu::streams:: gpu::captures:: gpu::cuda::)
  string(REGEX MATCH "([a-z]+)::$" name ${group})
  gpuarena_test(${CMAKE_MATCH_1} "nvidia-smi -L || exit 77; driver_tests ${group} --ignored --test-threads 1 --nocapture"
    SUITE drivers BUNDLE_ONLY)
endforeach()
