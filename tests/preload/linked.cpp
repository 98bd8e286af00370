// A program that is preloaded and also links the library has one pool for each device.
#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "driver.hpp"

using namespace driver;

namespace {

// The device has just been started. Each side then keeps its own way of freeing.
void expect_one_pool() {
  for (int round = 0; round < 3; ++round) {
    OK(gpuarena_deallocate(default_pool(), allocate_linked(40 * MiB), nullptr));
    const CUdeviceptr plain = allocate(40 * MiB);
    CHECK_EQ(pool_of(plain), default_pool());
    CU(cuMemFree(plain));
  }
  gpuarena_stats stats{};
  stats.struct_size = sizeof stats;
  OK(gpuarena_get_stats(default_pool(), 0, &stats));
  CHECK_EQ(stats.failures, 0u);

  unsigned flags = 0;
  CU(cuMemHostGetFlags(&flags, allocate_pinned(KiB)));
  void *linked = allocate_linked(KiB);
  const CUdeviceptr plain = allocate(KiB);
  const SlowWork work(make_stream(), 300);
  OK(gpuarena_deallocate(default_pool(), linked, GPUARENA_NO_STREAM));
  CHECK(!work.is_done());
  CU(cuMemFree(plain));
  CHECK(work.is_done());
}

}  // namespace

CASE(pages_of_the_default_pool_serve_plain_calls) {
  start_with("limit=64MiB");
  default_pool();
  expect_one_pool();
}

CASE(pages_of_plain_calls_become_the_default_pool) {
  start_with("limit=64MiB");
  CU(cuMemFree(allocate(KiB)));
  expect_one_pool();
}

CASE(pages_of_the_default_pool_go_at_a_reset_and_both_sides_get_the_next_pool) {
  start_with("limit=64MiB");
  const size_t total = really_free_bytes();
  for (int round = 0; round < 2; ++round) {
    expect_one_pool();
    void *block = allocate_linked(40 * MiB);
    gpuarena_pool *old = default_pool();
    CU(cuDevicePrimaryCtxReset(0));
    start();
    CHECK_GE(really_free_bytes(), total - MiB);
    OK(gpuarena_deallocate(old, block, nullptr));
    REFUSED(gpuarena_allocate(old, KiB, nullptr, &block), CONTEXT_LOST, "");
  }
}

CASE(pages_of_a_created_context_are_not_the_default_pools) {
  const CUcontext primary = start(), own = create_context();
  const CUdeviceptr block = allocate(KiB);
  CU(cuCtxSetCurrent(primary));
  void *kept = allocate_linked(KiB);
  CHECK_NE(pool_of(block), default_pool());
  CU(cuCtxDestroy(own));
  CU(cuMemsetD8(reinterpret_cast<CUdeviceptr>(kept), 1, KiB));
}

CASE(pages_stay_on_the_gpu_when_the_default_pool_is_the_hosts) {
  start_with("backend=host");
  CHECK_NE(pool_of(allocate(KiB)), default_pool());
  CU(cuMemsetD8(allocate(KiB), 1, KiB));
}

CASE(pages_that_linked_code_freed_on_a_stream_do_not_spoil_a_capture_that_needs_room) {
  start();
  CU(cuMemFree(allocate(KiB)));
  CUstream blocking = nullptr;
  CUdeviceptr refused = 0;
  CUgraph graph = nullptr;
  CU(cuStreamCreate(&blocking, CU_STREAM_DEFAULT));
  OK(gpuarena_deallocate(default_pool(), allocate_linked(64 * MiB), nullptr));
  CU(cuStreamBeginCapture(blocking, CU_STREAM_CAPTURE_MODE_RELAXED));
  CHECK_EQ(cuMemAlloc(&refused, size_t{1} << 50), CUDA_ERROR_OUT_OF_MEMORY);
  CU(cuStreamEndCapture(blocking, &graph));
}

// The first query opens the pool for the preload. The second thread's comes a little later in each round.
CASE(pages_of_the_default_pool_are_known_to_a_thread_that_asks_while_another_opens_it) {
  for (int round = 0; round < 200; ++round) {
    const CUcontext context = start();
    const auto block = reinterpret_cast<CUdeviceptr>(allocate_linked(KiB));
    std::atomic<int> arrived{0};
    const auto size_after = [&](std::chrono::nanoseconds delay) {
      size_t size = 0;
      CU(cuCtxSetCurrent(context));
      for (++arrived; arrived < 2;) std::this_thread::yield();
      for (const auto end = std::chrono::steady_clock::now() + delay; std::chrono::steady_clock::now() < end;) {}
      CU(cuMemGetAddressRange(nullptr, &size, block));
      return size;
    };
    auto late = std::async(std::launch::async, size_after, std::chrono::nanoseconds(10 * round * round));
    CHECK_EQ(size_after({}), KiB);
    CHECK_EQ(late.get(), KiB);
    CU(cuDevicePrimaryCtxReset(0));
  }
}
