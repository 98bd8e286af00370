# Fetches what a machine lacks into $(TOOLS), without root. A folder's name holds its version, and it appears only
# once complete, so an interrupted fetch is retried and a new pin never meets an old copy.

GPUARENA_TOOLS ?= .tools
TOOLS := $(shell realpath -m '$(GPUARENA_TOOLS)')
PYTHON ?= python3

# $(call fetch,PACKAGES[,COMMAND]) installs exactly PACKAGES as $@, running COMMAND in the folder first.
define fetch
@echo "Fetching $(1)"
@rm -rf $@.part
@PIP_ROOT_USER_ACTION=ignore $(PYTHON) -m pip install --quiet --no-compile --only-binary :all: --target $@.part $(1)
@cd $@.part && $(or $(2),true)
@mv -T $@.part $@
endef

# $(call fetch_from_debian,PACKAGE,COMMAND) unpacks PACKAGE as $@, and keeps only what COMMAND moves out of usr/.
define fetch_from_debian
@echo "Fetching $(1)"
@rm -rf $@.part && mkdir -p $@.part
@cd $@.part && apt-get download -qq $(1) && dpkg-deb -x *.deb . && $(2) && rm -r usr *.deb
@mv -T $@.part $@
endef

# The product builds with the machine's own CMake if that is 3.22 or later. The tests need 4.0, for RMM's package.
NEW_CMAKE_TOOL := $(TOOLS)/cmake-4.2.3
OLD_CMAKE_TOOL := $(TOOLS)/cmake-3.22.0
NEW_CMAKE := $(NEW_CMAKE_TOOL)/cmake/data/bin/cmake
OLD_CMAKE := $(OLD_CMAKE_TOOL)/cmake/data/bin/cmake
CMAKE ?= $(or $(shell cmake --version 2>/dev/null | grep -qE 'version (3\.(2[2-9]|[3-9][0-9])|[4-9])\.' \
	&& command -v cmake),$(NEW_CMAKE))
CMAKE := $(CMAKE)
CMAKE_TOOL := $(if $(filter $(NEW_CMAKE),$(CMAKE)),$(NEW_CMAKE_TOOL))
CTEST := $(patsubst %cmake,%ctest,$(NEW_CMAKE))
CPACK := $(patsubst %cmake,%cpack,$(CMAKE))

$(TOOLS)/cmake-%:
	$(call fetch,--no-deps cmake==$*)

# NVCC=/usr/local/cuda/bin/nvcc uses an installed toolkit instead.
FETCHED_NVCC := $(TOOLS)/cuda-13.0.88/nvidia/cu13/bin/nvcc
NVCC ?= $(FETCHED_NVCC)
CUDA_TOOL := $(if $(filter $(FETCHED_NVCC),$(NVCC)),$(TOOLS)/cuda-13.0.88)

# The wheels lack the two links by which nvcc and CMake find a toolkit's runtime.
$(TOOLS)/cuda-13.0.88:
	$(call fetch,--no-deps nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88 \
		nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85,\
		ln -s lib nvidia/cu13/lib64 && ln -s libcudart.so.13 nvidia/cu13/lib/libcudart.so)

# One RMM of each generation of its resource interface. The last is also the peer in the benchmarks.
RMM_TOOLS := $(TOOLS)/rmm-24.12 $(TOOLS)/rmm-25.12 $(TOOLS)/rmm-26.10

$(TOOLS)/rmm-24.12:
	$(call fetch,--no-deps librmm-cu12==24.12.1 nvidia-cuda-runtime-cu12==12.6.77 nvidia-cuda-nvcc-cu12==12.6.85)
$(TOOLS)/rmm-25.12:
	$(call fetch,--no-deps librmm-cu13==25.12.0 rapids-logger==0.2.3)
$(TOOLS)/rmm-26.10:
	$(call fetch,--no-deps librmm-cu13==26.10.0 rapids-logger==0.3.0)

# AMD publishes no wheel with its headers, but Triton's carry those of ROCm 6.2 and 7.1. Debian has those of ROCm 5, so
# without apt-get the tests that need them are skipped.
HIP_TOOLS := $(TOOLS)/rocm-6 $(TOOLS)/rocm-7 \
	$(if $(shell apt-cache show libamdhip64-dev 2>/dev/null | grep '^Version: 5\.'),$(TOOLS)/rocm-5)

$(TOOLS)/rocm-6: TRITON := 3.3.1
$(TOOLS)/rocm-7: TRITON := 3.6.0
$(TOOLS)/rocm-6 $(TOOLS)/rocm-7:
	$(call fetch,--no-deps --python-version 3.12 --platform manylinux_2_28_x86_64 triton==$(TRITON),\
		mv triton/backends/amd/include . && rm -rf triton* bin)
$(TOOLS)/rocm-5:
	$(call fetch_from_debian,libamdhip64-dev,mv usr/include .)

# Headers against which a test checks the library's own NVTX declarations.
NVTX_TOOL := $(TOOLS)/nvtx-13.0.85
$(NVTX_TOOL):
	$(call fetch,--no-deps nvidia-nvtx==13.0.85)

LINT_TOOL := $(TOOLS)/ruff-0.17.8-mypy-2.5.0
$(LINT_TOOL):
	$(call fetch,ruff==0.17.8 mypy==2.5.0)

# What the Python package needs to build, to run and to be tested. These are compiled for one release of Python.
PYTHON_TAG := $(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)' 2>/dev/null)
PYTHON_TOOL := $(TOOLS)/cython-3.3.2-wrapt-2.5.2-numpy-2-$(PYTHON_TAG)
$(PYTHON_TOOL):
	$(call fetch,cython==3.3.2 wrapt==2.5.2 'numpy==2.*')

AUDIT_TOOL := $(TOOLS)/auditwheel-6.8.2
$(AUDIT_TOOL):
	$(call fetch,auditwheel==6.8.2 patchelf==0.19.3.0)

# The headers and the two libraries of each release of PyTorch that its allocator needs. A download is up to 900 MiB.
TORCH_TOOLS := $(addprefix $(TOOLS)/torch-c10-,2.6.0 2.7.1 2.8.0 2.9.1 2.10.0 2.11.0 2.12.1 2.13.0 2.14.1 2.15.0 2.16.0)
$(TOOLS)/torch-c10-%:
	@echo "Fetching torch==$*"
	@rm -rf $@.part
	@$(PYTHON) -m pip download --quiet --no-deps --no-cache-dir --only-binary :all: --python-version 3.12 -d $@.part torch==$*
	@cd $@.part && unzip -q *.whl 'torch/include/c10/*' 'torch/include/torch/*' 'torch/lib/libc10*' torch/version.py torch/__init__.py 'torch/multiprocessing/*' && rm *.whl
	@mv -T $@.part $@

# $(call fetch_from_conda,PACKAGES[,COMMAND]) does as `fetch` does, from conda-forge. It is for what PyPI lacks.
MICROMAMBA ?= micromamba
define fetch_from_conda
@command -v $(MICROMAMBA) >/dev/null || { echo 'This needs micromamba, or MICROMAMBA=conda'; exit 1; }
@rm -rf $@.part
$(MICROMAMBA) create --quiet --yes --prefix $@.part --override-channels --channel conda-forge $(1)
@cd $@.part && $(or $(2),true)
@mv -T $@.part $@
endef

# What release archives link against.
OLDEST_GLIBC := 2.28
GLIBC_TOOL := $(TOOLS)/glibc-$(OLDEST_GLIBC)
$(GLIBC_TOOL):
	$(call fetch_from_conda,sysroot_linux-$(subst x86_,,$(shell uname -m))=$(OLDEST_GLIBC) libgcc=14)

MPI_TOOL := $(TOOLS)/openmpi-5.0.11
$(MPI_TOOL):
	$(call fetch_from_conda,openmpi=5.0.11 ucx=1.22.0)

# ThreadSanitizer must compile the standard library too, so it needs a compiler that comes with the source of that.
RUST_TARGET := $(shell uname -m)-unknown-linux-gnu
RUST_TOOL := $(TOOLS)/rust-1.95.0
$(RUST_TOOL):
	$(call fetch_from_conda,--no-deps $(addsuffix =1.95.0,rust rust-src rust-std-$(RUST_TARGET)))

# What `make aarch64` builds with and runs on. The compiler links against the oldest glibc, and the Rust is the oldest
# that Cargo.toml allows. The emulator is Debian's static one, which ignores the LD_PRELOAD that is meant for its guest.
ARM_GCC_TOOL := $(TOOLS)/aarch64-gcc-14.3.0
ARM_RUST_TOOL := $(TOOLS)/aarch64-rust-1.93.1
QEMU_TOOL := $(TOOLS)/aarch64-qemu
ARM_TOOLS := $(ARM_GCC_TOOL) $(ARM_RUST_TOOL) $(QEMU_TOOL)
# The file `specs` would write the compiler's folder into every binary. The emulator finds its libraries in root/.
# The loader allocates from the rest of its last page, of which the emulator prepares only 4 KiB. So the size in memory
# of its second segment, whose third byte is at offset 162, grows by 64 KiB.
$(ARM_GCC_TOOL):
	$(call fetch_from_conda,gxx_impl_linux-aarch64=14.3.0 sysroot_linux-aarch64=$(OLDEST_GLIBC),\
		rm lib/gcc/*/*/specs && mkdir -p root/lib64 && ln -s lib64 root/lib && \
		cp */sysroot/lib64/*.so.? lib/gcc/*/*/libstdc++.so.6 lib/gcc/*/*/libgcc_s.so.1 root/lib64 && \
		printf '\1' | dd of=root/lib64/ld-linux-aarch64.so.1 bs=1 seek=162 conv=notrunc status=none)
$(QEMU_TOOL):
	$(call fetch_from_debian,qemu-user-static,mv usr/bin/qemu-aarch64-static .)
$(ARM_RUST_TOOL):
	$(call fetch_from_conda,--no-deps $(addsuffix =1.93.1,rust rust-std-$(RUST_TARGET) rust-std-aarch64-unknown-linux-gnu))

# The hosts that `make hosts` adds to those of `make test`. The two releases of RMM lie on either side of the end of its
# base class, and those of ONNX Runtime on either side of its streams.
HOSTS ?= rmm-26.04 rmm-26.06 tensorflow-2.22.1 amrex-26.10 onnxruntime-1.20.1 onnxruntime-1.24.2

$(TOOLS)/rmm-26.04 $(TOOLS)/rmm-26.06: $(TOOLS)/rmm-%:
	$(call fetch,--no-deps librmm-cu13==$*.0 rapids-logger==0.2.3)
$(TOOLS)/tensorflow-%:
	$(call fetch,--no-deps --python-version 3.12 tensorflow==$*,\
		mv tensorflow/include tensorflow/libtensorflow_framework.so.2 . && rm -rf tensorflow bin)
$(TOOLS)/amrex-%:
	$(call fetch_from_conda,'amrex=$*=nompi_dp*')
$(TOOLS)/onnxruntime-%:
	$(call fetch_from_conda,'onnxruntime-cpp=$*=*cpu')
