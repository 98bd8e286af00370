// client ROUTE [LIBRARY]: finds the driver's entries by one route, and allocates and frees through them.
// With LIBRARY, it loads that after its first allocation, and reports whether each block can be exported.
// With --fill in its place, it reports how much memory it can have.
#define _GNU_SOURCE
#include <cuda.h>
#include <cudaTypedefs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "glibc.h"

#define MUST(call) ((call) == 0 ? (void)0 : (fprintf(stderr, "%s failed\n", #call), exit(1)))

static const char *route;
static void *driver;
static PFN_cuMemFree_v3020 free_block;
static CUdeviceptr last;

static int is_route(const char *name) { return strcmp(route, name) == 0; }

static void *find(const char *name, const char *suffix, int version) {
  char exported[64];
  snprintf(exported, sizeof exported, "%s%s", name, suffix);
  if (is_route("handle")) return dlsym(driver, exported);
  if (is_route("default")) return dlsym(RTLD_DEFAULT, exported);
  if (is_route("bypass")) return glibc_dlsym(driver, exported);
  void *entry = NULL;
  if (is_route("old")) {
    const PFN_cuGetProcAddress_v11030 get = dlsym(driver, "cuGetProcAddress");
    MUST(get(name, &entry, 11040, 0));
    return entry;
  }
  // As the runtime does, which asks the function for itself.
  PFN_cuGetProcAddress_v12000 get = dlsym(driver, "cuGetProcAddress_v2");
  MUST(get("cuGetProcAddress", (void **)&get, 12000, 0, NULL));
  MUST(get(name, &entry, version, is_route("per-thread") ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM : 0, NULL));
  return entry;
}

#define CALL(name, suffix, version, ...) ((PFN_##name##_v##version)find(#name, suffix, version))(__VA_ARGS__)

// Registered before the first allocation, so it runs after the pools have closed, as a static destructor does.
static void free_last(void) {
  if (last && free_block(last) != CUDA_SUCCESS) _Exit(1);
}

// Prints the device's size in MiB, how many blocks of 12 MiB it gives, up to 20, and then how many managed ones.
static int fill(void) {
  size_t free = 0, total = 0;
  CUdeviceptr blocks[20];
  int plain = 0, managed = 0;
  MUST(CALL(cuMemGetInfo, "_v2", 3020, &free, &total));
  while (plain < 20 && CALL(cuMemAlloc, "_v2", 3020, &blocks[plain], 12 << 20) == 0) ++plain;
  for (int i = 0; i < plain; ++i) MUST(free_block(blocks[i]));
  while (managed < 20 && CALL(cuMemAllocManaged, "", 6000, blocks, 12 << 20, CU_MEM_ATTACH_GLOBAL) == 0) ++managed;
  printf("%zu %d %d", total >> 20, plain, managed);
  return 0;
}

int main(int argc, char **argv) {
  MUST(argc < 2);
  route = argv[1];
  if (is_route("no-driver")) return dlsym(RTLD_DEFAULT, "cuMemAlloc_v2") != NULL || dlerror() == NULL;

  driver = dlopen("libcuda.so.1", RTLD_NOW | (is_route("default") ? RTLD_GLOBAL : RTLD_LOCAL));
  MUST(!driver);
  CUcontext context = NULL;
  MUST(CALL(cuInit, "", 2000, 0));
  // As the runtime does, which makes its context only after such a refusal.
  MUST(CALL(cuMemAlloc, "_v2", 3020, &last, 1) != CUDA_ERROR_INVALID_CONTEXT);
  MUST(CALL(cuDevicePrimaryCtxRetain, "", 7000, &context, 0));
  MUST(CALL(cuCtxSetCurrent, "", 4000, context));
  free_block = find("cuMemFree", "_v2", 3020);
  if (argc > 2 && strcmp(argv[2], "--fill") == 0) return fill();
  atexit(free_last);
  for (int round = 0; round < 3; ++round) {
    if (last) MUST(free_block(last));
    MUST(CALL(cuMemAlloc, "_v2", 3020, &last, 3 << 20));
    if (argc > 2) {
      CUipcMemHandle handle;
      MUST(CALL(cuIpcGetMemHandle, "", 4010, &handle, last));
      printf("%s ", memcmp(&handle, "gpuaren", 7) == 0 ? "ours" : "driver");
      dlsym(dlopen(argv[2], RTLD_NOW), "getppid");
    }
  }
  MUST(dlerror() != NULL);
}
