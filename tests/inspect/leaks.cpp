// A program that knows nothing of gpuarena, and leaks at the three marked lines. One runs before `main`, and one on
// every pass. With DRIVER_API it needs no runtime, so it also runs on the stand-in driver.
#include <cstdio>
#include <cstdlib>
#include <thread>

#ifdef DRIVER_API
#include <cuda.h>
using Pointer = CUdeviceptr;
#define ALLOCATE cuMemAlloc
#define FREE cuMemFree
static bool start() {
  CUcontext context;
  return !cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context);
}
#else
#include <cuda_runtime.h>
using Pointer = float *;
#define ALLOCATE cudaMalloc
#define FREE cudaFree
static bool start() { return cudaSetDevice(0) == cudaSuccess; }
#endif

static void require(bool holds) {
  if (!holds) std::abort();
}

struct Tables {
  Pointer weights{};
  Tables() { require(start() && !ALLOCATE(&weights, 3 << 20)); }  // leak in Tables::Tables
} tables;

// It allocates and frees after `main` has returned.
struct Scratch {
  Pointer block{};
  ~Scratch() { FREE(block), ALLOCATE(&block, 512), FREE(block); }
};

void solve_step() {
  Pointer work, halo;
  require(!ALLOCATE(&work, 32 << 20));
  require(!ALLOCATE(&halo, 1 << 20));  // leak in solve_step
  require(!FREE(work));
}

void load_mesh() {
  Pointer mesh;
  require(start() && !ALLOCATE(&mesh, 7 << 20));  // leak in load_mesh
}

int main() {
  static Scratch scratch;
  require(!ALLOCATE(&scratch.block, 4096));
  std::thread(load_mesh).join();
  for (int pass = 0; pass < 20; ++pass) solve_step();
  std::puts("finished");
}
