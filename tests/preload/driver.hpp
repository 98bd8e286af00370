// The CUDA driver as a program linked with -lcuda sees it: the real one, or the stand-in.
#pragma once

#include <cuda.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <future>
#include <string>
#include <thread>

#include "glibc.h"
#include "harness/cases.hpp"

// The form that every supported driver has.
extern "C" CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device);

#define CU(call) CHECK_EQ(call, CUDA_SUCCESS)

namespace driver {

using namespace harness;

// Makes the device's primary context current.
inline CUcontext start(CUdevice device = 0) {
  int devices = 0;
  if (cuInit(0) != CUDA_SUCCESS || cuDeviceGetCount(&devices) != CUDA_SUCCESS || devices <= device) {
    skip("too few GPUs");
  }
  CUcontext context = nullptr;
  CU(cuDevicePrimaryCtxRetain(&context, device));
  CU(cuCtxSetCurrent(context));
  return context;
}

// The preload reads its options at the first allocation, and every case has a process of its own.
inline CUcontext start_with(const std::string &options) {
  const char *given = std::getenv("GPUARENA_OPTIONS");
  setenv("GPUARENA_OPTIONS", (options + "," + (given ? given : "")).c_str(), 1);
  return start();
}

// It becomes current.
inline CUcontext create_context(CUdevice device = 0) {
  CUcontext context = nullptr;
  CU(cuCtxCreate_v2(&context, 0, device));
  return context;
}

// A green context with all of the first device. It becomes current.
inline CUgreenCtx create_green() {
  int version = 0;
  CU(cuDriverGetVersion(&version));
  if (version < 12040) skip("the driver has no green contexts");
  CUdevResource resource = {};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  CUcontext context = nullptr;
  CU(cuDeviceGetDevResource(0, &resource, CU_DEV_RESOURCE_TYPE_SM));
  CU(cuDevResourceGenerateDesc(&description, &resource, 1));
  CU(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
  CU(cuCtxFromGreenCtx(&context, green));
  CU(cuCtxSetCurrent(context));
  return green;
}

inline CUdeviceptr allocate(size_t size) {
  CUdeviceptr block = 0;
  CU(cuMemAlloc(&block, size));
  return block;
}

inline void *allocate_pinned(size_t size, unsigned flags = 0) {
  void *block = nullptr;
  CU(cuMemHostAlloc(&block, size, flags));
  return block;
}

inline CUstream make_stream() {
  CUstream stream = nullptr;
  CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

inline CUmemPoolProps plain_properties() {
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  return properties;
}

inline CUmemoryPool create_mempool(const CUmemPoolProps &properties = plain_properties()) {
  CUmemoryPool mempool = nullptr;
  CU(cuMemPoolCreate(&mempool, &properties));
  return mempool;
}

inline size_t free_bytes() {
  size_t free = 0, total = 0;
  CU(cuMemGetInfo(&free, &total));
  return free;
}

// The driver's own function, past the preload.
#define UNHOOKED(name) reinterpret_cast<decltype(&name)>(glibc_dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))

// As another process would see it.
inline size_t really_free_bytes() {
  size_t free = 0, total = 0;
  CU(UNHOOKED(cuMemGetInfo_v2)(&free, &total));
  return free;
}

// A freed block stays with us, where the driver would have it back.
inline bool is_pooling() {
  const size_t before = really_free_bytes();
  const CUdeviceptr block = allocate(256 * MiB);
  const size_t during = really_free_bytes();
  CU(cuMemFree(block));
  return during == before || really_free_bytes() < during + MiB;
}

// The pool that has a live block at `address`, or null.
inline gpuarena_pool *pool_of(CUdeviceptr address) {
  gpuarena_pool *pool = nullptr;
  gpuarena_pool_of(reinterpret_cast<void *>(address), &pool);
  return pool;
}

inline gpuarena_pool *default_pool() {
  gpuarena_pool *pool = nullptr;
  OK(gpuarena_default_pool(0, &pool));
  return pool;
}

// Allocates as code that links the library does.
inline void *allocate_linked(size_t size) {
  void *block = nullptr;
  OK(gpuarena_allocate(default_pool(), size, nullptr, &block));
  return block;
}

inline int byte_at(CUdeviceptr address) {
  unsigned char byte = 0;
  CU(cuMemcpyDtoH(&byte, address, 1));
  return byte;
}

// Makes a call that blocks on another thread, and gives it time to get that far.
inline std::future<CUresult> begin_call(CUcontext context, const std::function<CUresult()> &call) {
  auto result = std::async(std::launch::async, [=] {
    CU(cuCtxSetCurrent(context));
    return call();
  });
  result.wait_for(std::chrono::milliseconds(100));
  return result;
}

// Keeps a stream busy until it is released, or for `milliseconds`.
class SlowWork {
 public:
  explicit SlowWork(CUstream stream, int milliseconds = 50) : milliseconds_(milliseconds) {
    CU(cuLaunchHostFunc(stream, run, this));
  }

  ~SlowWork() {
    for (is_released_ = true; !is_done_;) std::this_thread::yield();
  }

  bool is_done() const { return is_done_; }

 private:
  static void run(void *data) {
    auto &work = *static_cast<SlowWork *>(data);
    for (int i = 0; i < work.milliseconds_ && !work.is_released_; ++i) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    work.is_done_ = true;
  }

  const int milliseconds_;
  std::atomic<bool> is_released_{false}, is_done_{false};
};

}  // namespace driver
