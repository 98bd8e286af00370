gpuarena_program(gpuarena_bench
  main.cpp platforms.cu report.cpp scripts.cpp with_cuda.cpp with_gpuarena.cpp with_rmm.cpp LINK rmm_26.10)
# The plug-in calls back into the program.
set_target_properties(gpuarena_bench PROPERTIES ENABLE_EXPORTS ON)

# The PyTorch plug-in travels as source, for bench-with-torch to compile.
gpuarena_script(bench-with-torch)
file(GLOB headers CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.hpp)
foreach(source IN LISTS headers ITEMS with_torch.cpp)
  configure_file(${source} ${source} COPYONLY)
  install(FILES ${source} DESTINATION benches COMPONENT bundle EXCLUDE_FROM_ALL)
endforeach()

gpuarena_test(all "bench-with-torch --traces traces --csv $GPUARENA_TEST_LOGS/bench.csv"
  SUITE bench TIMEOUT 300 BUNDLE_ONLY)
# A part of `all`, for when time is short.
gpuarena_test(interfaces "bench-with-torch --traces traces --workloads rmm-replay,torch-replay,threads,in-turn,cold-400 \
--csv $GPUARENA_TEST_LOGS/interfaces.csv" SUITE bench TIMEOUT 90 BUNDLE_ONLY)
gpuarena_test(fill "bench-with-torch --traces traces --workloads fullest,slabs --allocators torch,gpuarena"
  SUITE bench TIMEOUT 600 BUNDLE_ONLY)
gpuarena_test(changing_sizes "gpuarena_bench --workloads changing --allocators gpuarena"
  SUITE bench TIMEOUT 600 BUNDLE_ONLY)
gpuarena_test(bench_runs_on_host "gpuarena_bench --host --traces traces --streams default,raw --patience 0.3")
gpuarena_test(bench_runs_near_limits_on_host "gpuarena_bench --host --traces traces --workloads fullest,slabs,changing --patience 0.01")

gpuarena_program(gpuarena_floors floors.cpp CUDA STANDALONE)
gpuarena_test(floors gpuarena_floors SUITE bench BUNDLE_ONLY)

gpuarena_script(torch_allocators.py)
foreach(name largest_batch step_time stream_programs)
  gpuarena_script(${name}.py)
  gpuarena_test(${name} "PYTHONPATH=$PWD/python python3 bin/${name}.py" SUITE bench TIMEOUT 600 BUNDLE_ONLY)
endforeach()
