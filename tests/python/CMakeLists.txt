# The Python package. `make wheel` runs without_gpu.py again, on the installed wheel.

gpuarena_script(support.py on_gpu.py arrays.py torch_calls.py torch_programs.py "${PROJECT_SOURCE_DIR}/docs/python.md")
gpuarena_test(python_package
  "PYTHONPATH=$PWD/python:'${GPUARENA_PYTHON_TOOL}' python3 -B '${CMAKE_CURRENT_SOURCE_DIR}/without_gpu.py'")

foreach(module arrays torch_calls torch_programs)
  gpuarena_test(${module} "PYTHONPATH=$PWD/python python3 bin/on_gpu.py ${module}" SUITE python TIMEOUT 150)
endforeach()
