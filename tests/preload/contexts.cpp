// Under the preload, blocks of one context beside work in another that the program created.
#include <functional>
#include <future>

#include "driver.hpp"

using namespace driver;

namespace {

// `free` gets a busy stream of `other` while `owner`, which is current, captures. Its block is released by the
// first waiting free after the capture, and the work must be over by then.
void expect_wait(CUcontext owner, CUcontext other, const std::function<void(CUstream)> &free) {
  CU(cuCtxSetCurrent(owner));
  const CUdeviceptr later = allocate(KiB);
  const CUstream capturing = make_stream();
  CUgraph graph = nullptr;
  CU(cuStreamBeginCapture(capturing, CU_STREAM_CAPTURE_MODE_RELAXED));
  CU(cuCtxSetCurrent(other));
  const CUstream busy = make_stream();
  const SlowWork work(busy, 300);
  CU(cuCtxSetCurrent(owner));
  free(busy);
  CU(cuCtxSetCurrent(owner));
  CU(cuStreamEndCapture(capturing, &graph));
  CU(cuMemFree(later));
  CHECK(work.is_done());
}

// Makes a call that blocks on another thread, and gives it time to get that far.
std::future<CUresult> begin_call(CUcontext context, const std::function<CUresult()> &call) {
  auto result = std::async(std::launch::async, [=] {
    CU(cuCtxSetCurrent(context));
    return call();
  });
  result.wait_for(std::chrono::milliseconds(100));
  return result;
}

}  // namespace

CASE(pages_across_contexts_a_free_during_a_capture_covers_the_current_one) {
  const CUcontext owner = start();
  void *block = allocate_pinned(KiB, CU_MEMHOSTALLOC_PORTABLE);
  const CUcontext other = create_context();
  expect_wait(owner, other, [&](CUstream) {
    CU(cuCtxSetCurrent(other));
    CU(cuMemFreeHost(block));
  });
}

CASE(pages_across_contexts_a_free_during_a_capture_covers_its_stream) {
  const CUcontext owner = start();
  const CUdeviceptr block = allocate(KiB);
  expect_wait(owner, create_context(), [&](CUstream busy) { CU(cuMemFreeAsync(block, busy)); });
}

CASE(pages_across_contexts_a_free_during_a_capture_covers_a_peer) {
  start(1);
  const CUcontext owner = start();
  const CUdeviceptr block = allocate(KiB);
  const CUcontext visitor = create_context(1);
  CU(cuCtxEnablePeerAccess(owner, 0));
  expect_wait(owner, visitor, [&](CUstream) { CU(cuMemFree(block)); });
}

// This and the next are for the stand-in: driver 580 itself waits for the whole device when it ends a context.
CASE(pages_ending_a_context_does_not_wait_for_the_current_one) {
  start();
  const CUcontext ended = create_context();
  allocate(MiB);
  const CUcontext staying = create_context();
  const SlowWork work(make_stream(), 10'000);
  CUcontext found = nullptr;
  CU(cuCtxDestroy(ended));
  CHECK(!work.is_done());
  CU(cuCtxGetCurrent(&found));
  CHECK_EQ(found, staying);
}

CASE(pages_a_wait_for_one_context_does_not_hold_up_the_end_of_another) {
  const CUcontext owner = start();
  const CUdeviceptr block = allocate(KiB), later = allocate(KiB);
  const CUstream capturing = make_stream();
  const CUcontext idle = create_context();
  create_context();
  const CUstream busy = make_stream();
  CUgraph graph = nullptr;
  std::future<CUresult> waiting;
  {
    const SlowWork work(busy, 10'000);
    CU(cuCtxSetCurrent(owner));
    CU(cuStreamBeginCapture(capturing, CU_STREAM_CAPTURE_MODE_RELAXED));
    CU(cuMemFreeAsync(block, busy));
    CU(cuStreamEndCapture(capturing, &graph));
    waiting = begin_call(owner, [&] { return cuMemFree(later); });
    CU(cuCtxDestroy(idle));
    CHECK(!work.is_done());
  }
  CU(waiting.get());
}

CASE(pages_across_contexts_a_free_on_a_stream_does_not_block_and_its_context_may_end) {
  const CUcontext owner = start();
  const CUdeviceptr block = allocate(4 * MiB), later = allocate(KiB);
  const CUstream capturing = make_stream();
  const CUcontext other = create_context();
  const CUstream busy = make_stream();
  CUgraph graph = nullptr;
  {
    const SlowWork work(busy, 10'000);
    CU(cuCtxSetCurrent(owner));
    CU(cuStreamBeginCapture(capturing, CU_STREAM_CAPTURE_MODE_RELAXED));
    CU(cuMemFreeAsync(block, busy));
    CHECK(!work.is_done());
    CU(cuStreamEndCapture(capturing, &graph));
  }
  CU(cuCtxDestroy(other));
  CU(cuMemFree(later));
  CHECK_EQ(allocate(4 * MiB), block);
}

CASE(pages_across_contexts_a_free_waits_for_a_peer_that_is_ending) {
  start(1);
  const CUcontext owner = start();
  const CUdeviceptr block = allocate(KiB);
  const CUcontext visitor = create_context(1);
  CU(cuCtxEnablePeerAccess(owner, 0));
  const SlowWork work(make_stream(), 500);
  CU(cuCtxSetCurrent(owner));
  auto ending = begin_call(owner, [&] { return cuCtxDestroy(visitor); });
  CU(cuMemFree(block));
  CHECK(work.is_done());
  CU(ending.get());
}

CASE(pages_across_contexts_a_free_waits_for_an_earlier_user_that_is_ending) {
  const CUcontext owner = start();
  const CUdeviceptr first = allocate(KiB), second = allocate(KiB);
  const CUcontext user = create_context();
  CU(cuMemFree(first));
  const SlowWork work(make_stream(), 500);
  CU(cuCtxSetCurrent(owner));
  auto ending = begin_call(owner, [&] { return cuCtxDestroy(user); });
  CU(cuMemFree(second));
  CHECK(work.is_done());
  CU(ending.get());
  CHECK_EQ(cuMemFree(second), CUDA_ERROR_INVALID_VALUE);
}

CASE(pages_across_contexts_ending_the_owner_waits_for_the_users_of_freed_blocks) {
  const CUcontext primary = start();
  const CUstream capturing = make_stream();
  for (const bool during_capture : {false, true}) {
    const CUcontext owner = create_context();
    const CUdeviceptr block = allocate(4 * MiB);
    create_context();
    const CUstream busy = make_stream();
    const SlowWork work(busy, 500);
    CU(cuMemFreeAsync(block, busy));
    CU(cuCtxSetCurrent(primary));
    CUgraph graph = nullptr;
    if (during_capture) CU(cuStreamBeginCapture(capturing, CU_STREAM_CAPTURE_MODE_RELAXED));
    CU(cuCtxDestroy(owner));
    CHECK(work.is_done());
    if (during_capture) CU(cuStreamEndCapture(capturing, &graph));
  }
}

CASE(pages_across_contexts_frees_on_streams_do_not_block_and_are_not_repeated) {
  const CUcontext owner = start();
  const CUdeviceptr first = allocate(4 * MiB), second = allocate(KiB);
  const CUstream own = make_stream();
  create_context();
  const CUstream busy = make_stream();
  const SlowWork work(busy, 10'000);
  CU(cuMemFreeAsync(first, busy));
  CU(cuCtxSetCurrent(owner));
  CU(cuMemFreeAsync(second, own));
  CHECK(!work.is_done());
  for (const CUstream stream : {own, busy}) CHECK_EQ(cuMemFreeAsync(first, stream), CUDA_ERROR_INVALID_VALUE);
  CHECK_NE(allocate(4 * MiB), first);
}

CASE(pages_across_contexts_frees_on_anothers_stream_do_not_pile_up) {
  const CUcontext owner = start();
  create_context();
  const CUstream stream = make_stream();
  CU(cuCtxSetCurrent(owner));
  const size_t before = free_bytes();
  for (int i = 0; i < 8; ++i) {
    CU(cuMemFreeAsync(allocate(before / 10), stream));
    CHECK(free_bytes() > before / 2);
  }
}

CASE(pages_across_contexts_an_allocation_waits_for_blocks_that_another_thread_is_releasing) {
  const CUcontext owner = start();
  const size_t size = free_bytes() / 10 * 6;
  const CUdeviceptr block = allocate(size);
  create_context();
  const CUstream busy = make_stream();
  const SlowWork work(busy, 1'000);
  // Past `max_idle`, so that this call does the releasing.
  auto releasing = begin_call(owner, [&] { return cuMemFreeAsync(block, busy); });
  CU(cuCtxSetCurrent(owner));
  allocate(size);
  CU(releasing.get());
}

CASE(pages_across_contexts_a_free_does_not_spoil_a_blocking_capture_in_the_current_one) {
  start();
  void *block = allocate_pinned(KiB, CU_MEMHOSTALLOC_PORTABLE);
  create_context();
  CUstream capturing = nullptr;
  CUgraph graph = nullptr;
  CU(cuStreamCreate(&capturing, CU_STREAM_DEFAULT));
  CU(cuStreamBeginCapture(capturing, CU_STREAM_CAPTURE_MODE_RELAXED));
  CU(cuMemFreeHost(block));
  CU(cuStreamEndCapture(capturing, &graph));
}

CASE(pages_across_contexts_a_free_covers_a_green_one_which_may_end) {
  const CUcontext owner = start();
  int version = 0;
  CU(cuDriverGetVersion(&version));
  if (version < 12040) skip("the driver has no green contexts");
  const CUdeviceptr first = allocate(KiB), second = allocate(KiB), third = allocate(KiB);
  CUdevResource resource = {};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  CUcontext context = nullptr;
  CU(cuDeviceGetDevResource(0, &resource, CU_DEV_RESOURCE_TYPE_SM));
  CU(cuDevResourceGenerateDesc(&description, &resource, 1));
  CU(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
  CU(cuCtxFromGreenCtx(&context, green));
  CU(cuCtxSetCurrent(context));
  const CUstream busy = make_stream();
  const SlowWork work(busy, 300);
  CU(cuMemFreeAsync(first, busy));
  CU(cuMemFree(second));
  CHECK(work.is_done());
  CU(cuStreamDestroy(busy));
  CU(cuCtxSetCurrent(owner));
  CU(cuGreenCtxDestroy(green));
  CU(cuMemFree(third));
}
