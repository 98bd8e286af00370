// Under the preload, calls that take device memory on the side while that memory lies idle.
#include <cudaTypedefs.h>

#include <cstdio>
#include <tuple>

#include "replacements.hpp"

// The header declares these old forms only for the driver's own build.
using PFN_cuIpcOpenMemHandle_v4010 = PFN_cuIpcOpenMemHandle_v11000;
using PFN_cuGraphInstantiate_v10000 = CUresult (*)(CUgraphExec *, CUgraph, CUgraphNode *, char *, size_t);
using PFN_cuGraphInstantiate_v11000 = PFN_cuGraphInstantiate_v10000;

using namespace driver;

namespace {

size_t wanted_bytes;
int attempts;
std::string received;

template <class... Arguments>
std::string bytes_of(const Arguments &...arguments) {
  return (std::string(reinterpret_cast<const char *>(&arguments), sizeof arguments) + ...);
}

template <class... Arguments>
CUresult take_memory(Arguments... arguments) {
  ++attempts;
  received = bytes_of(arguments...);
  return really_free_bytes() >= wanted_bytes ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

// Every byte of every argument differs, so a hook whose signature is not the header's changes what arrives.
template <class... Arguments>
void expect_retry(const char *name, CUresult (*)(Arguments...)) {
  std::printf("    %s\n", name);
  replace(name, take_memory<Arguments...>);
  std::tuple<Arguments...> arguments;
  unsigned char next = 0;
  const auto number = [&](auto &argument) {
    for (size_t i = 0; i < sizeof argument; ++i) reinterpret_cast<unsigned char *>(&argument)[i] = ++next;
  };
  std::apply([&](auto &...each) { (number(each), ...); }, arguments);

  // The first free ends the shortage of the last round, after which frees keep their memory.
  for (int i = 0; i < 2; ++i) CU(cuMemFree(allocate(64 * MiB)));
  attempts = 0;
  CU(std::apply(hook<CUresult(Arguments...)>(name), arguments));
  CHECK_EQ(attempts, 2);
  CHECK(received == std::apply(bytes_of<Arguments...>, arguments));
}

}  // namespace

#define EXPECT_RETRY(name, suffix, version) expect_retry(#name #suffix, PFN_##name##_v##version{})
#define EXPECT_RETRY_OF_BOTH(name, version) EXPECT_RETRY(name, , version), EXPECT_RETRY(name, _ptsz, version)

CASE(calls_that_run_out_of_memory_get_what_is_idle_and_are_made_again) {
  start();
  wanted_bytes = really_free_bytes() - 32 * MiB;
  EXPECT_RETRY(cuCtxCreate, _v3, 11040);
  EXPECT_RETRY(cuCtxCreate, _v4, 12050);
  EXPECT_RETRY(cuCtxSetLimit, , 3010);
  EXPECT_RETRY(cuStreamCreateWithPriority, , 5050);
  EXPECT_RETRY(cuGreenCtxStreamCreate, , 12050);

  EXPECT_RETRY(cuMemHostRegister, _v2, 6050);
  EXPECT_RETRY(cuMemPoolImportPointer, , 11020);
  EXPECT_RETRY(cuMemImportFromShareableHandle, , 10020);
  EXPECT_RETRY(cuIpcOpenMemHandle, , 4010);
  EXPECT_RETRY(cuIpcOpenMemHandle, _v2, 11000);

  EXPECT_RETRY(cuModuleLoad, , 2000);
  EXPECT_RETRY(cuModuleLoadData, , 2000);
  EXPECT_RETRY(cuModuleLoadDataEx, , 2010);
  EXPECT_RETRY(cuModuleLoadFatBinary, , 2000);
  EXPECT_RETRY(cuLibraryLoadData, , 12000);
  EXPECT_RETRY(cuLibraryLoadFromFile, , 12000);
  EXPECT_RETRY(cuModuleGetFunction, , 2000);
  EXPECT_RETRY(cuModuleGetGlobal, _v2, 3020);
  EXPECT_RETRY(cuLibraryGetKernel, , 12000);
  EXPECT_RETRY(cuLibraryGetModule, , 12000);
  EXPECT_RETRY(cuLibraryGetGlobal, , 12000);
  EXPECT_RETRY(cuLibraryGetManaged, , 12000);
  EXPECT_RETRY(cuLibraryGetUnifiedFunction, , 12000);
  EXPECT_RETRY(cuKernelGetFunction, , 12000);
  EXPECT_RETRY(cuKernelSetAttribute, , 12000);
  EXPECT_RETRY(cuKernelSetCacheConfig, , 12000);
  EXPECT_RETRY(cuFuncLoad, , 12040);

  EXPECT_RETRY(cuGraphInstantiate, , 10000);
  EXPECT_RETRY(cuGraphInstantiate, _v2, 11000);
  EXPECT_RETRY(cuGraphInstantiateWithFlags, , 11040);
  EXPECT_RETRY_OF_BOTH(cuGraphInstantiateWithParams, 12000);
  EXPECT_RETRY_OF_BOTH(cuGraphUpload, 11010);
  EXPECT_RETRY_OF_BOTH(cuGraphLaunch, 10000);

  EXPECT_RETRY_OF_BOTH(cuLaunchKernel, 4000);
  EXPECT_RETRY_OF_BOTH(cuLaunchKernelEx, 11060);
  EXPECT_RETRY_OF_BOTH(cuLaunchCooperativeKernel, 9000);
}

// The pool calls these too, so they are refused only after it has grown.
CASE(streams_events_and_mappings_that_run_out_of_memory_get_what_is_idle) {
  std::atomic<CUresult> *refusals[] = {&REFUSAL_OF(cuStreamCreate), &REFUSAL_OF(cuEventCreate), &REFUSAL_OF(cuMemMap)};
  CUstream stream = nullptr;
  CUevent event = nullptr;
  const std::function<CUresult()> calls[] = {[&] { return cuStreamCreate(&stream, 0); },
                                             [&] { return cuEventCreate(&event, 0); },
                                             [] { return cuMemMap(0, 0, 0, 0, 0); }};
  start();
  for (int i = 0; i < 3; ++i) {
    for (int round = 0; round < 2; ++round) CU(cuMemFree(allocate(64 * MiB)));
    const size_t before = really_free_bytes();
    *refusals[i] = CUDA_ERROR_OUT_OF_MEMORY;
    CHECK_EQ(calls[i](), CUDA_ERROR_OUT_OF_MEMORY);
    *refusals[i] = CUDA_SUCCESS;
    CHECK_GE(really_free_bytes(), before + 64 * MiB);
  }
}
