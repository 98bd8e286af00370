// Under the preload, the calls that it makes to the driver on its own account.
#include "replacements.hpp"

using namespace driver;

namespace {

int calls;

template <int use, class... Arguments>
void count_calls(const char *name, CUresult (*given)(Arguments...)) {
  static const auto real = given;
  replace(name, +[](Arguments... arguments) { return ++calls, real(arguments...); });
}

#define COUNT_CALLS(name) count_calls<__COUNTER__>(#name, UNHOOKED(name))

int calls_when_warm(const std::function<void()> &pair) {
  pair();
  calls = 0;
  pair();
  return calls;
}

}  // namespace

// The allocation asks for the current context and its id, and the free for the current context.
CASE(pages_cost_three_queries_more_than_the_pools_own_warm_pair) {
  COUNT_CALLS(cuCtxGetCurrent), COUNT_CALLS(cuCtxGetId), COUNT_CALLS(cuCtxGetDevice), COUNT_CALLS(cuCtxSynchronize);
  COUNT_CALLS(cuCtxPushCurrent_v2), COUNT_CALLS(cuDevicePrimaryCtxGetState), COUNT_CALLS(cuStreamIsCapturing);
  start();
  gpuarena_pool *pool = nullptr;
  OK(gpuarena_pool_of(reinterpret_cast<void *>(allocate(KiB)), &pool));
  const int own = calls_when_warm([&] {
    const gpuarena_request request{sizeof request, KiB, 512, GPUARENA_NO_STREAM, 0, 0, nullptr};
    void *block = nullptr;
    OK(gpuarena_allocate_ex(pool, &request, &block));
    OK(gpuarena_deallocate(pool, block, GPUARENA_NO_STREAM));
  });
  const int hooked = calls_when_warm([] { CU(cuMemFree(allocate(KiB))); });
  CHECK_EQ(hooked, own + 3);
}

// Each call asks only for the current context.
CASE(pages_cost_two_queries_more_than_the_pools_own_warm_pair_on_a_stream) {
  COUNT_CALLS(cuCtxGetCurrent), COUNT_CALLS(cuCtxGetId), COUNT_CALLS(cuStreamGetCtx), COUNT_CALLS(cuDeviceGetMemPool);
  COUNT_CALLS(cuCtxPushCurrent_v2), COUNT_CALLS(cuStreamIsCapturing), COUNT_CALLS(cuEventRecord);
  start();
  const CUstream stream = make_stream();
  gpuarena_pool *pool = pool_of(allocate(KiB));
  const int own = calls_when_warm([&] {
    void *block = nullptr;
    OK(gpuarena_allocate(pool, KiB, stream, &block));
    OK(gpuarena_deallocate(pool, block, stream));
  });
  const int hooked = calls_when_warm([&] {
    CUdeviceptr block = 0;
    CU(cuMemAllocAsync(&block, KiB, stream));
    CU(cuMemFreeAsync(block, stream));
  });
  CHECK_EQ(hooked, own + 2);
}

// The preload holds its lock on the mempools while it asks the driver about one that it does not know.
CASE(pages_serve_warm_requests_that_name_mempools_in_turn_without_a_lock) {
  static std::promise<void> is_asking, may_answer;
  replace("cuDeviceGetMemPool", +[](CUmemoryPool *mempool, CUdevice device) {
    is_asking.set_value();
    CHECK(may_answer.get_future().wait_for(std::chrono::seconds(5)) == std::future_status::ready);
    return UNHOOKED(cuDeviceGetMemPool)(mempool, device);
  });
  const CUcontext context = start();
  CUmemoryPool mempools[32];
  for (CUmemoryPool &mempool : mempools) mempool = create_mempool();
  CUdeviceptr block = 0, other = 0;
  const auto use_each = [&] {
    for (const CUmemoryPool mempool : mempools) {
      CU(cuMemAllocFromPoolAsync(&block, KiB, mempool, nullptr));
      CU(cuMemFreeAsync(block, nullptr));
    }
  };
  use_each();
  auto cold = begin_call(context, [&] { return cuMemAllocAsync(&other, KiB, nullptr); });
  is_asking.get_future().wait();
  use_each();
  may_answer.set_value();
  CU(cold.get());
}

CASE(pages_leave_a_mempool_for_decompression_only_to_a_device_that_can) {
  static int algorithms;
  replace("cuDeviceGetAttribute", +[](int *value, CUdevice_attribute attribute, CUdevice device) {
    if (attribute == CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK) return *value = algorithms, CUDA_SUCCESS;
    return UNHOOKED(cuDeviceGetAttribute)(value, attribute, device);
  });
  start();
  CUmemPoolProps properties = plain_properties();
  properties.usage = CU_MEM_POOL_CREATE_USAGE_HW_DECOMPRESS;
  for (algorithms = 0; algorithms < 2; ++algorithms) {
    CUdeviceptr block = 0;
    CU(cuMemAllocFromPoolAsync(&block, KiB, create_mempool(properties), nullptr));
    CHECK_EQ(pool_of(block) != nullptr, algorithms == 0);
  }
}

CASE(pages_set_the_contexts_flags_for_mpi_only_once) {
  COUNT_CALLS(cuCtxSetFlags);
  start();
  const int on = 1;
  for (int message = 0; message < 3; ++message) {
    CU(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, allocate(KiB)));
  }
  CHECK_EQ(calls, 1);
}

CASE(a_driver_that_lacks_a_required_function_gets_every_call) {
  replace_entry("cuDevicePrimaryCtxRelease_v2", nullptr);
  start();
  CHECK(!is_pooling());
}
