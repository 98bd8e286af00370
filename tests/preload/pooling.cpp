// What the preload does that the driver would not. These run on the stand-in, which has four devices.
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <vector>

#include "driver.hpp"

#undef cuGetProcAddress
extern "C" CUresult cuGetProcAddress(const char *name, void **entry, int version, cuuint64_t flags);

using namespace driver;

namespace {

// A call that a global capture allows runs out of memory while a fifth of the device lies idle.
CUresult create_pages_during_a_capture() {
  const size_t total = really_free_bytes();
  const CUstream stream = make_stream();
  CUgraph graph = nullptr;
  CUmemGenericAllocationHandle pages = 0;
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  CU(cuMemFree(allocate(total / 5)));
  CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  const CUresult result = cuMemCreate(&pages, total / (20 * MiB) * 18 * MiB, &properties, 0);
  CU(cuStreamEndCapture(stream, &graph));
  return result;
}

}  // namespace

CASE(pooling_keeps_at_most_a_quarter_of_the_device_idle) {
  start();
  const size_t total = really_free_bytes();
  CUdeviceptr blocks[12];
  for (CUdeviceptr &block : blocks) block = allocate(total / 20);
  for (const CUdeviceptr block : blocks) CU(cuMemFree(block));
  CHECK_GE(really_free_bytes(), total / 4 * 3 - MiB);
  CHECK_LE(really_free_bytes(), total / 10 * 9);
}

CASE(pooling_gives_all_of_the_device_and_then_leaves_room_again) {
  start();
  const size_t total = really_free_bytes();
  std::vector<CUdeviceptr> blocks;
  for (CUdeviceptr block; cuMemAlloc(&block, 16 * MiB) == CUDA_SUCCESS;) blocks.push_back(block);
  CHECK_GE(blocks.size(), total / (16 * MiB) - 1);
  for (size_t i = 0; i < blocks.size(); i += 2) CU(cuMemFree(blocks[i]));
  CHECK_GE(really_free_bytes(), total / 50);
  size_t again = 0;
  for (CUdeviceptr block; cuMemAlloc(&block, 40 * MiB) == CUDA_SUCCESS;) again += 40 * MiB;
  CHECK_GE(again, total / 2 - 40 * MiB);
}

CASE(pooling_takes_idle_memory_from_another_context) {
  start();
  const size_t total = really_free_bytes();
  CU(cuMemFree(allocate(total / 5)));
  create_context();
  CHECK_GE(free_bytes(), total - 4 * MiB);
  allocate(total / 10 * 9);
}

CASE(pooling_gives_idle_memory_to_an_allocation_during_a_capture) {
  start();
  const size_t total = really_free_bytes();
  const CUstream stream = make_stream();
  CUgraph graph = nullptr;
  CU(cuMemFree(allocate(total / 5)));
  CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  allocate(total / 10 * 9);
  CU(cuStreamEndCapture(stream, &graph));
}

CASE(pooling_makes_room_without_spoiling_a_global_capture) {
  start();
  CU(create_pages_during_a_capture());
}

CASE(pages_freed_on_anothers_stream_make_room_without_spoiling_a_global_capture) {
  const CUcontext other = start(1), owner = start();
  const CUdeviceptr first = allocate(64 * MiB), second = allocate(KiB);
  CU(cuCtxSetCurrent(other));
  const CUstream stream = make_stream();
  for (const CUdeviceptr block : {first, second}) {
    CU(cuMemFreeAsync(block, stream));
    CU(cuStreamSynchronize(stream));
  }
  CU(cuCtxSetCurrent(owner));
  CU(create_pages_during_a_capture());
}

CASE(pages_with_a_check_on_make_room_without_spoiling_a_global_capture) {
  start_with("guard_bytes");
  CU(create_pages_during_a_capture());
}

CASE(pages_get_a_last_check_when_their_context_ends) {
  start_with("guard_bytes");
  const CUcontext own = create_context();
  CU(cuMemsetD8(allocate(1000), 1, 1001));
  FILE *log = std::tmpfile();
  dup2(fileno(log), STDERR_FILENO);
  CU(cuCtxDestroy(own));
  char line[512] = "";
  CHECK_GE(pread(fileno(log), line, sizeof line - 1, 0), 1);
  CHECK(std::string(line).find("1000") != std::string::npos);
}

CASE(pooling_ends_a_context_without_spoiling_a_capture_in_another) {
  const CUcontext primary = start();
  const size_t total = really_free_bytes();
  const CUstream stream = make_stream();
  CUgraph graph = nullptr;
  const CUcontext own = create_context();
  allocate(total / 2);
  start(1);
  allocate_pinned(KiB);
  CU(cuCtxSetCurrent(primary));
  CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  CU(cuCtxDestroy(own));
  CU(cuDevicePrimaryCtxReset(1));
  CU(cuStreamEndCapture(stream, &graph));
  CHECK_GE(really_free_bytes(), total - 4 * MiB);
}

CASE(pooling_waits_for_a_peer_context_that_the_program_created) {
  const CUcontext owner = start();
  const CUdeviceptr block = allocate(KiB);
  create_context(1);
  CU(cuCtxEnablePeerAccess(owner, 0));
  const SlowWork work(make_stream(), 300);
  CU(cuCtxSetCurrent(owner));
  CU(cuMemFree(block));
  CHECK(work.is_done());
}

CASE(pooling_does_not_turn_peer_access_on_again) {
  const CUcontext owner = start(0), peer = start(1);
  CU(cuCtxEnablePeerAccess(owner, 0));
  CU(cuCtxDisablePeerAccess(owner));
  CU(cuCtxSetCurrent(owner));
  const CUdeviceptr block = allocate(KiB);
  CU(cuCtxSetCurrent(peer));
  CU(cuCtxEnablePeerAccess(owner, 0));
  CU(cuMemsetD8(block, 1, KiB));
}

// Opening a pipe holds the first thread up, as the loader's lock would.
CASE(pooling_does_not_wait_for_good_on_a_thread_that_is_making_the_pool) {
  const std::string pipe = "stalled-" + std::to_string(getpid());
  CHECK_EQ(mkfifo(pipe.c_str(), 0600), 0);
  start_with("trace=" + pipe);
  std::atomic<bool> one_is_done{false};
  on_threads(2, [&](size_t) {
    start();
    const CUdeviceptr block = allocate(KiB);
    if (!one_is_done.exchange(true)) CHECK_GE(open(pipe.c_str(), O_RDWR), 0);
    CU(cuMemFree(block));
  });
  unlink(pipe.c_str());
  CHECK(is_pooling());
}

CASE(pooling_lets_a_constructor_make_a_pool_while_another_thread_loads_the_driver) {
  static std::atomic<bool> in_constructor{false};
  static gpuarena_pool *pools[2];
  start();
  std::signal(SIGINT, [](int) {
    in_constructor = true;
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    OK(gpuarena_default_pool(0, &pools[0]));
  });
  std::thread other([] {
    while (!in_constructor) std::this_thread::yield();
    OK(gpuarena_default_pool(0, &pools[1]));
  });
  CHECK(dlopen("lib/libpreload_constructor.so", RTLD_NOW));
  other.join();
  CHECK_EQ(pools[0], pools[1]);
}

CASE(pages_and_a_pool_of_the_programs_inside_them_each_know_their_blocks) {
  start_with("pages=slabs");
  const gpuarena_upstream upstream{
      sizeof upstream, [](size_t size, void *) { return reinterpret_cast<void *>(allocate(size)); },
      [](void *slab, size_t, void *) { CU(cuMemFree(reinterpret_cast<CUdeviceptr>(slab))); }, nullptr};
  // The first is older than the preload's pool, and the second is newer.
  for (int i = 0; i < 2; ++i) {
    gpuarena_pool *pool = nullptr, *found = nullptr;
    void *block = nullptr;
    unsigned long long id = 0;
    OK(gpuarena_pool_create_upstream("backend=cuda", &upstream, &pool));
    OK(gpuarena_allocate(pool, KiB, nullptr, &block));
    OK(gpuarena_pool_of(block, &found));
    CHECK_EQ(found, pool);
    CU(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, reinterpret_cast<CUdeviceptr>(block)));
    CHECK_GE(id, 1ull << 62);
  }
}

CASE(pooling_resumes_however_a_capture_ends) {
  start();
  const CUstream stream = make_stream();
  CUgraph graph = nullptr;
  CHECK_NE(cuStreamBeginCapture(CU_STREAM_LEGACY, CU_STREAM_CAPTURE_MODE_RELAXED), CUDA_SUCCESS);
  CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  CHECK(!is_pooling());
  CHECK_NE(cuCtxSynchronize(), CUDA_SUCCESS);
  CHECK_NE(cuStreamEndCapture(stream, &graph), CUDA_SUCCESS);
  CHECK(is_pooling());

  const CUcontext own = create_context();
  CU(cuStreamBeginCapture(make_stream(), CU_STREAM_CAPTURE_MODE_RELAXED));
  CU(cuCtxDestroy(own));
  CHECK(is_pooling());
}

CASE(pooling_reuses_a_block_freed_during_a_capture_afterwards) {
  start_with("limit=64MiB");
  const CUstream stream = make_stream();
  CUgraph graph = nullptr;
  const CUdeviceptr block = allocate(40 * MiB);
  CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  CU(cuMemFree(block));
  CU(cuStreamEndCapture(stream, &graph));
  allocate(40 * MiB);
}

CASE(pooling_stops_at_a_limit_and_reports_it_as_free_memory) {
  start_with("limit=64MiB,host_limit=8MiB");
  CHECK_EQ(free_bytes(), 64 * MiB);
  CUdeviceptr block = allocate(40 * MiB), refused = 0;
  void *pinned = nullptr;
  CHECK_EQ(free_bytes(), 24 * MiB);
  CHECK_EQ(cuMemAlloc(&refused, 40 * MiB), CUDA_ERROR_OUT_OF_MEMORY);
  CHECK_EQ(cuMemHostAlloc(&pinned, 9 * MiB, 0), CUDA_ERROR_OUT_OF_MEMORY);
  CU(cuMemFree(block));
  allocate(64 * MiB);
}

CASE(pooling_opens_earlier_and_later_blocks_to_a_peer_and_waits_for_it) {
  const CUcontext first = start(0);
  const CUdeviceptr earlier = allocate(4 * MiB);
  const CUcontext unused = start(2), peer = start(1);
  CHECK_NE(cuMemsetD8(earlier, 1, 4 * MiB), CUDA_SUCCESS);
  std::vector<CUdeviceptr> blocks{earlier};
  for (const CUcontext owner : {first, unused}) {
    CU(cuCtxEnablePeerAccess(owner, 0));
    CHECK_EQ(cuCtxEnablePeerAccess(owner, 0), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    CU(cuCtxSetCurrent(owner));
    blocks.push_back(allocate(4 * MiB));
    CU(cuCtxSetCurrent(peer));
  }
  for (const CUdeviceptr block : blocks) CU(cuMemsetD8(block, 1, 4 * MiB));
  const SlowWork work(make_stream());
  CU(cuCtxSetCurrent(first));
  CU(cuMemFree(earlier));
  CHECK(work.is_done());
}

CASE(pooling_ends_a_context_at_its_last_detach) {
  start();
  const size_t total = really_free_bytes();
  CUcontext own = create_context();
  CU(cuCtxAttach(&own, 0));
  const CUdeviceptr block = allocate(total / 2);
  CU(cuCtxDetach(own));
  CU(cuMemsetD8(block, 1, 1));
  CU(cuCtxDetach(own));
  CHECK_EQ(really_free_bytes(), total);
}

CASE(pooling_hooks_the_form_that_was_asked_for_and_no_unknown_one) {
  const auto find = [](const char *name, int version, cuuint64_t flags) {
    void *entry = nullptr;
    CU(cuGetProcAddress(name, &entry, version, flags));
    return entry;
  };
  const auto hook = [](const char *name) { return dlsym(RTLD_DEFAULT, name); };
  constexpr cuuint64_t per_thread = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  CHECK_EQ(find("cuMemFreeAsync", 11040, 0), hook("cuMemFreeAsync"));
  CHECK_EQ(find("cuMemFreeAsync", 11040, per_thread), hook("cuMemFreeAsync_ptsz"));
  CHECK_EQ(find("cuDevicePrimaryCtxReset", 7000, 0), hook("cuDevicePrimaryCtxReset"));
  CHECK_EQ(find("cuDevicePrimaryCtxReset", 11040, per_thread), hook("cuDevicePrimaryCtxReset_v2"));
  CHECK_EQ(find("cuMemAllocManaged", 11030, per_thread), hook("cuMemAllocManaged"));
  CHECK_NE(find("cuMemAllocManaged", 11040, 0), hook("cuMemAllocManaged"));
}

CASE(pooling_leaves_a_forked_child_to_the_driver) {
  const CUcontext context = start();
  const CUdeviceptr block = allocate(KiB);
  CU(cuMemsetD8(block, 5, KiB));
  CHECK(is_pooling());
  // The stand-in's own lock must be free at the fork.
  CU(cuCtxSynchronize());
  const pid_t child = fork();
  if (child == 0) std::exit(is_pooling());
  int status = -1;
  waitpid(child, &status, 0);
  CHECK_EQ(status, 0);
  CU(cuCtxSetCurrent(context));
  CHECK_EQ(byte_at(block), 5);
}

CASE(pooling_leaves_the_programs_own_pools_alone) {
  start();
  CU(cuMemFree(allocate(KiB)));
  gpuarena_pool *pool = nullptr;
  void *block = nullptr;
  OK(gpuarena_pool_create("backend=cuda", &pool));
  OK(gpuarena_allocate(pool, KiB, nullptr, &block));
  CHECK_EQ(cuMemFree(reinterpret_cast<CUdeviceptr>(block)), CUDA_ERROR_INVALID_VALUE);
  OK(gpuarena_deallocate(pool, block, nullptr));
}

CASE(pooling_starts_larger_pinned_blocks_on_a_page) {
  start();
  allocate_pinned(1);
  for (const size_t size : {4 * KiB, static_cast<size_t>(sysconf(_SC_PAGESIZE))})
    CHECK_EQ(reinterpret_cast<uintptr_t>(allocate_pinned(size)) % size, 0u);
}

CASE(pages_with_a_fence_for_a_free_the_host_goes_on_and_the_block_waits) {
  start_with("free_waits=false");
  const CUdeviceptr block = allocate(4 * MiB);
  const SlowWork work(make_stream(), 10'000);
  CU(cuMemFree(block));
  CHECK_NE(allocate(4 * MiB), block);
  CHECK(!work.is_done());
}

CASE(pages_give_a_reused_address_a_new_buffer_id) {
  start();
  unsigned long long ids[2];
  for (auto &id : ids) {
    const CUdeviceptr block = allocate(KiB);
    CU(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, block));
    CU(cuMemFree(block));
  }
  CHECK_NE(ids[0], ids[1]);
}

CASE(pages_do_not_give_their_handles_away) {
  start();
  CUmemGenericAllocationHandle page = 0;
  CHECK_EQ(cuMemRetainAllocationHandle(&page, reinterpret_cast<void *>(allocate(KiB))), CUDA_ERROR_INVALID_VALUE);
}

CASE(whole_blocks_are_reused_for_near_sizes_only_and_export_their_own_bytes) {
  start();
  const CUdeviceptr cached = allocate(64 * MiB);
  CU(cuMemFree(cached));
  CHECK_NE(allocate(50 * MiB), cached);
  CHECK_EQ(allocate(59 * MiB), cached);
  for (const unsigned char value : {1, 2}) {
    CUdeviceptr block = allocate(KiB), opened = 0;
    CUipcMemHandle handle;
    CU(cuMemsetD8(block, value, KiB));
    CU(cuIpcGetMemHandle(&handle, block));
    CU(cuIpcOpenMemHandle(&opened, handle, 0));
    CHECK_EQ(byte_at(opened), value);
  }
}

CASE(pages_come_from_the_host_with_fallback_and_live_blocks_stay) {
  start_with("fallback,limit=64MiB");
  const auto location = [](CUdeviceptr block) {
    gpuarena_pool *pool = nullptr;
    gpuarena_block_info info{};
    info.struct_size = sizeof info;
    OK(gpuarena_pool_of(reinterpret_cast<void *>(block), &pool));
    OK(gpuarena_get_block_info(pool, reinterpret_cast<void *>(block), &info));
    return info.location;
  };
  const CUdeviceptr first = allocate(48 * MiB), spilled = allocate(48 * MiB), large = allocate(100 * MiB);
  CHECK(location(first) == GPUARENA_ON_DEVICE && location(spilled) == GPUARENA_ON_HOST && location(large) == GPUARENA_ON_HOST);
  CU(cuMemsetD8(spilled, 1, 48 * MiB));
  CU(cuMemFree(first));
  CHECK(location(allocate(48 * MiB)) == GPUARENA_ON_DEVICE && location(spilled) == GPUARENA_ON_HOST);
  CU(cuMemFree(spilled));
  CU(cuMemFree(large));
}
