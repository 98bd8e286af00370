gpuarena_program(whole_program
  main.cpp memory.cpp o2.cpp render.cu sort.cu "${PROJECT_SOURCE_DIR}/tests/gpu/kernels.cu" LINK rmm_26.10)
# Only the bundle needs it, and Thrust is slow to compile.
set_target_properties(whole_program PROPERTIES EXCLUDE_FROM_ALL ON)

gpuarena_script(whole_programs.py)
gpuarena_test(whole_programs "PYTHONPATH=$PWD/python python3 bin/whole_programs.py" SUITE bench TIMEOUT 150 BUNDLE_ONLY)
