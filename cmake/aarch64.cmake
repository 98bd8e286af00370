# The toolchain file of `make aarch64`. cmake/on-aarch64 puts the compilers on the PATH.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-conda-linux-gnu-g++)
# The tests take only headers from the build machine's CUDA toolkit, whose libraries cannot be linked here.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
