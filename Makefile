# The front door: fetches tools, then calls CMake, which calls cargo. `make help` lists the commands.

PREFIX ?= /usr/local
# The optimised links take minutes, so `make test` does without them unless it is told otherwise.
export PROFILE ?= $(if $(filter test,$(MAKECMDGOALS)),dev,release)
JOBS ?= $(shell nproc)
BUILD ?= build
# PORTABLE=1 links against the oldest glibc that is supported, as `make package` does.
PORTABLE ?=
# The commit of the last release.
RELEASED := 345710a
MAKEFLAGS += --no-print-directory

.PHONY: all help install demo configure programs check test tsan asan hosts mpi compat gpu-bundle package source-archive \
	wheel python-compat released aarch64 header abi lint clean
.NOTPARALLEL:
all:

include cmake/tools.mk

# Two build trees, so that the product needs no CUDA toolkit. They share cargo's folder, so Rust is compiled once.
PRODUCT := $(BUILD)/product
TESTS := $(BUILD)/tests
ARM := $(BUILD)/aarch64
ON_ARM := cmake/on-aarch64 $(ARM_TOOLS)
OLD_GLIBC := $(if $(PORTABLE),$(GLIBC_TOOL))
CARGO_FOLDER := $(abspath $(or $(CARGO_TARGET_DIR),target))
SETTINGS = -S . --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_LIBDIR=lib \
	-DGPUARENA_CARGO_PROFILE=$(PROFILE) '-DGPUARENA_CARGO_TARGET_DIR=$(CARGO_FOLDER)' \
	-DGPUARENA_OLD_GLIBC=$(OLD_GLIBC) $(CMAKE_FLAGS)
PIP_SETTINGS = --config-settings cmake.define.GPUARENA_CARGO_PROFILE=$(PROFILE) \
	--config-settings 'cmake.define.GPUARENA_CARGO_TARGET_DIR=$(CARGO_FOLDER)'
CARGO_TEST := cargo test --workspace --locked

help:  ## this list
	@sed -n 's/^\([a-z0-9-]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 16

all: $(CMAKE_TOOL) $(OLD_GLIBC)  ## build the libraries and the command
	@$(CMAKE) $(SETTINGS) -B $(PRODUCT)
	@$(CMAKE) --build $(PRODUCT) -j $(JOBS)

install: all  ## install into PREFIX=DIR
	@$(CMAKE) --install $(PRODUCT) --prefix '$(PREFIX)'

demo: all  ## install into build/prefix, build an example against that, and replay the sample trace
	@$(CMAKE) --install $(PRODUCT) --prefix $(BUILD)/prefix >/dev/null
	@$(CMAKE) -S examples-cpp/replay -B $(BUILD)/demo --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
		'-DCMAKE_PREFIX_PATH=$(abspath $(BUILD)/prefix)'
	@$(CMAKE) --build $(BUILD)/demo
	$(BUILD)/demo/replay samples/array_analytics.csv

configure: $(NVTX_TOOL) $(NEW_CMAKE_TOOL) $(OLD_GLIBC) $(CUDA_TOOL) $(RMM_TOOLS) $(HIP_TOOLS) $(PYTHON_TOOL)
	@$(NEW_CMAKE) $(SETTINGS) -B $(TESTS) -DGPUARENA_BUILD_TESTS=ON \
		-DCMAKE_CUDA_COMPILER=$(NVCC) -DGPUARENA_TOOLS=$(TOOLS) -DGPUARENA_PYTHON_TOOL=$(PYTHON_TOOL) \
		'-DGPUARENA_HOSTS=$(subst $() ,;,$(WITH_HOSTS))'

programs: configure  ## build the C, C++ and CUDA tests and benchmarks, or only TARGETS='a b'
	@$(NEW_CMAKE) --build $(TESTS) -j $(JOBS) $(if $(TARGETS),--target $(TARGETS))

check: programs  ## run those tests, or only those that match ONLY=REGEX
	@# Many tests spend their time waiting, so two run for each core.
	@$(CTEST) --test-dir $(TESTS) --output-on-failure --no-tests=error -j $$((2 * $(JOBS))) $(if $(ONLY),-R '$(ONLY)')

test:  ## every test that needs no GPU
	@# Fetching and linking keep only one core busy, so the Rust tests compile beside them.
	@$(CARGO_TEST) --quiet --no-run & $(MAKE) programs; status=$$?; wait $$! && exit $$status
	@$(MAKE) check
	$(CARGO_TEST) --no-fail-fast

tsan: $(RUST_TOOL)  ## the threaded Rust tests under ThreadSanitizer, or those whose names contain ONLY=TEXT
	cmake/sanitize thread $(RUST_TOOL) $(RUST_TARGET) $(or $(ONLY),thread boundary:: guard:: streams:: traps:: trace::)

asan: $(RUST_TOOL)  ## the offset and record code, and the random programs, under AddressSanitizer; also takes ONLY
	cmake/sanitize address $(RUST_TOOL) $(RUST_TARGET) $(or $(ONLY),fit:: blocks:: boundary:: model::)

hosts: $(addprefix $(TOOLS)/,$(HOSTS))  ## the adapters in the real hosts, or in only HOSTS='amrex-26.10'
	@$(MAKE) check 'WITH_HOSTS=$(HOSTS)' TARGETS=compat 'ONLY=^compat\.|^adapters\.(cccl|rmm_2[4-9])'

mpi: $(MPI_TOOL)  ## two ranks of Open MPI on the host backend; later bundles then have the suite `mpi`
	@$(MAKE) check 'CMAKE_FLAGS=$(CMAKE_FLAGS) -DGPUARENA_MPI=$(MPI_TOOL)' TARGETS=cluster_mpi ONLY=^mpi_on

python-compat: $(TORCH_TOOLS)  ## run the allocator under each PyTorch's c10, and install by pip from the source and from git
	@$(MAKE) programs TARGETS='gpuarena_python standin_cuda'
	PYTHONPATH=$(TESTS)/python $(PYTHON) tests/python/releases/run.py $(TESTS) $(dir $(NVCC)).. $(TORCH_TOOLS)
	tests/python/wheel $(NEW_CMAKE) . $(PIP_SETTINGS)
	tests/python/wheel $(NEW_CMAKE) 'git+file://$(CURDIR)' $(PIP_SETTINGS)

released: all $(NEW_CMAKE_TOOL) $(CUDA_TOOL) $(TOOLS)/rmm-26.10  ## the last release's programs, on this library and its headers
	@rm -rf $(BUILD)/released/new
	@$(CMAKE) --install $(PRODUCT) --prefix $(BUILD)/released/new >/dev/null
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
		tests/packaging/released/run $(RELEASED) $(BUILD)/released $(NEW_CMAKE) $(NVCC) $(TOOLS)/rmm-26.10

aarch64: $(ARM_TOOLS)  ## build/aarch64/gpuarena-VERSION-linux-aarch64.tar.gz, cross-built and tested under qemu-user
	$(ON_ARM) $(MAKE) all check BUILD=$(ARM) 'CARGO_TARGET_DIR=$(CARGO_FOLDER)/aarch64' PORTABLE= TARGETS=emulated ONLY=^emulated
	@rm -f $(ARM)/gpuarena-*-linux-*.tar.gz
	@$(ON_ARM) $(CPACK) --config $(ARM)/product/CPackConfig.cmake -B '$(abspath $(ARM))'
	CC=aarch64-conda-linux-gnu-gcc $(ON_ARM) \
		tests/packaging/old-glibc $(ARM)/gpuarena-*-linux-*.tar.gz $(ARM_GCC_TOOL) $(OLDEST_GLIBC)

compat: released aarch64 hosts tsan asan mpi python-compat  ## the checks that are too slow for CI, or download too much

gpu-bundle: configure  ## gpu-bundle/, to run the GPU tests and benchmarks elsewhere; TRACES=DIR adds traces
	@$(NEW_CMAKE) --build $(TESTS) -j $(JOBS) --target gpu_bundle
	@cmake/bundle/assemble $(NEW_CMAKE) $(TESTS) gpu-bundle '$(TRACES)'

package: $(CMAKE_TOOL) $(GLIBC_TOOL)  ## build/gpuarena-VERSION-linux-ARCH.tar.gz, checked against glibc 2.28
	@$(MAKE) all PORTABLE=1
	@rm -f $(BUILD)/gpuarena-*-linux-*.tar.gz
	@$(CPACK) --config $(PRODUCT)/CPackConfig.cmake -B '$(abspath $(BUILD))'
	tests/packaging/old-glibc $(BUILD)/gpuarena-*-linux-*.tar.gz $(GLIBC_TOOL) $(OLDEST_GLIBC)

wheel: $(NEW_CMAKE_TOOL) $(GLIBC_TOOL) $(AUDIT_TOOL)  ## build/gpuarena-VERSION-TAGS.whl for manylinux, checked in a fresh environment
	@rm -rf $(BUILD)/wheel $(BUILD)/gpuarena-*.whl
	$(PYTHON) -m pip wheel --quiet --no-deps -w $(BUILD)/wheel . $(PIP_SETTINGS) \
		--config-settings cmake.define.GPUARENA_OLD_GLIBC=$(GLIBC_TOOL)
	@PATH=$(AUDIT_TOOL)/bin:$$PATH PYTHONPATH=$(AUDIT_TOOL) $(PYTHON) -m auditwheel repair -w $(BUILD) --only-plat \
		--plat manylinux_$(subst .,_,$(OLDEST_GLIBC))_$(shell uname -m) $(BUILD)/wheel/*.whl
	PYTHON=$(PYTHON) tests/python/wheel $(NEW_CMAKE) $(BUILD)/gpuarena-*.whl

source-archive: $(OLD_CMAKE_TOOL)  ## build/gpuarena-VERSION-source.tar.gz: HEAD and its crates, checked to build offline
	cmake/source-archive $(BUILD)
	tests/packaging/offline $(BUILD)/gpuarena-*-source.tar.gz $(OLD_CMAKE) $(OFFLINE_FLAGS)

abi: all  ## record the exported functions, struct layouts and constants, after adding to them
	$(PYTHON) tests/packaging/abi.py --record include $(PRODUCT)/lib

header:  ## regenerate gpuarena.h
	GPUARENA_WRITE_HEADER=1 cargo check --locked --features header

lint: $(LINT_TOOL)  ## formatting, clippy, ruff, mypy, and that gpuarena.h is current
	cargo fmt --all --check
	$(CARGO_TEST) --features header --test header
	$(LINT_TOOL)/bin/ruff check .
	$(LINT_TOOL)/bin/ruff format --check .
	git ls-files '*.py' ':!tests' | PYTHONPATH=$(LINT_TOOL) xargs -r $(PYTHON) -m mypy
	cargo clippy --workspace --all-targets --all-features --locked -- -D warnings
	@# Only a build without the feature `sim` shows what is dead, since that feature exports everything.
	cargo clippy --workspace --locked -- -D warnings

clean:  ## remove what was built, and keep the fetched tools
	rm -rf $(BUILD) target gpu-bundle
