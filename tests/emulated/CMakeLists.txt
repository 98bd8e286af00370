# What `make aarch64` runs under qemu-user. The emulator reports pages of 64 KiB, as Grace has.
if(NOT CMAKE_CROSSCOMPILING)
  return()
endif()

gpuarena_program(page_size page_size.c STANDALONE)
add_custom_target(emulated)
add_dependencies(emulated page_size conformance inspect ipc preload_cases preload_client)

function(emulated_test name command)
  gpuarena_test(emulated.${name} "export QEMU_PAGESIZE=65536; ${command}" TIMEOUT 1200)
endfunction()

# QEMU 9 has lost that setting, and the other tests would pass without it.
emulated_test(page_size "[[ $(page_size) == 65536 ]]")

# The emulator ignores limits on a process's memory, and spends time on every reserved page.
set(cases "--timeout 300 '!(under_a_cap_on_addresses*|*little_host_memory*|nine_hundred*)'")
set(standin LD_LIBRARY_PATH=$PWD/standin/cuda)
emulated_test(conformance_on.host "conformance --options backend=host ${cases}")
emulated_test(conformance_on.cuda "${standin} conformance --options backend=cuda ${cases}")
emulated_test(call_stacks "inspect --options backend=host --timeout 300 '*call_stack*'")
emulated_test(ipc "ipc --options backend=host --timeout 300 'both_processes*' 'a_view*' 'a_killed_importer*'")
# The stand-in imports a page by a form of `mremap` that the emulator lacks, and hundreds of contexts take minutes.
emulated_test(preload
  "${standin} gpuarena run preload_cases --timeout 300 'contract_!(ipc*)' 'pooling_!(follows_contexts_that_threads*)'")
# These two classes start only our own programs, and look the driver up in every way that `dlsym` offers.
emulated_test(dlsym "python3 '${PROJECT_SOURCE_DIR}/tests/preload/preload_process.py' $PWD/standin/cuda \
'${CMAKE_C_COMPILER}' Hooks BesideAQuota")
