// Under the preload, blocks of one context beside work in another that the program created.
#include <functional>
#include <future>

#include "driver.hpp"

using namespace driver;

namespace {

// `free` gets a busy stream of `other` while `owner`, which is current, captures. Its block is released by the
// first free after the capture, and the work must be over by then.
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
  // On a stream, so that this free waits for nothing on its own account.
  CU(cuMemFreeAsync(later, capturing));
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

CASE(pages_across_contexts_ending_one_does_not_wait_for_the_current_one) {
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

CASE(pages_across_contexts_a_wait_for_one_does_not_hold_up_the_end_of_another) {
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
