// cuMemAllocAsync and the driver's memory pools. The cases named `contract` also hold without the preload.
#include <vector>

#include "driver.hpp"

using namespace driver;

namespace {

CUdeviceptr allocate_async(size_t size, CUstream stream = nullptr, CUmemoryPool mempool = nullptr) {
  CUdeviceptr block = 0;
  CU(mempool ? cuMemAllocFromPoolAsync(&block, size, mempool, stream) : cuMemAllocAsync(&block, size, stream));
  return block;
}

CUdeviceptr filled(size_t size, unsigned char byte, CUmemoryPool mempool = nullptr) {
  const CUdeviceptr block = allocate_async(size, nullptr, mempool);
  CU(cuMemsetD8(block, byte, size));
  CU(cuCtxSynchronize());
  return block;
}

CUmemoryPool default_mempool() {
  CUmemoryPool mempool = nullptr;
  CU(cuDeviceGetDefaultMemPool(&mempool, 0));
  return mempool;
}

CUmemoryPool mempool_of(CUdeviceptr block) {
  CUmemoryPool mempool = nullptr;
  CU(cuPointerGetAttribute(&mempool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, block));
  return mempool;
}

size_t get(CUmemoryPool mempool, CUmemPool_attribute attribute) {
  size_t value = 0;
  CU(cuMemPoolGetAttribute(mempool, attribute, &value));
  return value;
}

void set(CUmemoryPool mempool, CUmemPool_attribute attribute, size_t value) {
  CU(cuMemPoolSetAttribute(mempool, attribute, &value));
}

constexpr auto threshold = CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
constexpr auto used = CU_MEMPOOL_ATTR_USED_MEM_CURRENT, peak_used = CU_MEMPOOL_ATTR_USED_MEM_HIGH;
constexpr auto reserved = CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, peak_reserved = CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH;

// Allocates and frees half of the device on a stream, twice, and returns what is then kept from other processes.
size_t kept_after_a_burst(size_t total) {
  for (int round = 0; round < 2; ++round) {
    CUdeviceptr blocks[10];
    for (CUdeviceptr &block : blocks) block = allocate_async(total / 20);
    for (const CUdeviceptr block : blocks) CU(cuMemFreeAsync(block, nullptr));
    CU(cuCtxSynchronize());
  }
  CU(cuMemFree(allocate(KiB)));
  return total - really_free_bytes();
}

}  // namespace

CASE(contract_async_blocks_are_not_reused_on_another_stream_early) {
  start();
  const CUstream first = make_stream(), second = make_stream();
  const CUdeviceptr block = allocate_async(4 * MiB, first);
  const SlowWork work(first);
  CU(cuMemsetD8Async(block, 1, 4 * MiB, first));
  CU(cuMemFreeAsync(block, first));
  const CUdeviceptr next = allocate_async(4 * MiB, second);
  CU(cuMemsetD8Async(next, 2, 4 * MiB, second));
  CU(cuCtxSynchronize());
  CHECK_EQ(byte_at(next), 2);
}

CASE(contract_async_statistics_follow_each_mempool_and_a_trim) {
  start();
  const CUmemoryPool mempool = create_mempool(), other = create_mempool();
  set(mempool, threshold, SIZE_MAX);
  CHECK_EQ(get(mempool, threshold), SIZE_MAX);
  const CUdeviceptr plain = allocate(MiB), small = filled(8 * MiB, 1, mempool), large = filled(200 * MiB, 1, mempool);
  CHECK_EQ(get(other, used) + get(other, reserved) + get(other, peak_reserved), 0u);
  CU(cuMemFreeAsync(large, nullptr));
  CU(cuCtxSynchronize());
  CHECK_EQ(get(mempool, used), 8 * MiB);
  CHECK_EQ(get(mempool, peak_used), 208 * MiB);
  CHECK_GE(get(mempool, reserved), 8 * MiB);

  CU(cuMemPoolTrimTo(mempool, 0));
  CHECK_LE(get(mempool, reserved), 64 * MiB);
  CHECK_GE(get(mempool, peak_reserved), 208 * MiB);
  CHECK_LE(get(mempool, peak_reserved), 272 * MiB);
  for (const auto peak : {peak_used, peak_reserved}) set(mempool, peak, 0);
  CHECK_LE(get(mempool, peak_used), 8 * MiB);
  CHECK_LE(get(mempool, peak_reserved), 64 * MiB);
  CU(cuMemFreeAsync(small, nullptr));
  CU(cuCtxSynchronize());
  CU(cuMemPoolTrimTo(mempool, 0));
  CHECK_EQ(get(mempool, used) + get(mempool, reserved), 0u);
  CU(cuMemFree(plain));
}

CASE(contract_async_blocks_name_the_mempool_that_was_current_and_outlive_it) {
  start();
  const CUmemoryPool mempool = create_mempool();
  CHECK_EQ(mempool_of(filled(KiB, 1)), default_mempool());
  CU(cuDeviceSetMemPool(0, mempool));
  const CUdeviceptr block = filled(KiB, 5);
  CUcontext context = start();
  CU(cuPointerGetAttribute(&context, CU_POINTER_ATTRIBUTE_CONTEXT, block));
  CHECK(!context);
  CHECK_EQ(mempool_of(block + 1), mempool);
  CU(cuMemPoolDestroy(mempool));
  CHECK_EQ(mempool_of(filled(KiB, 1)), default_mempool());
  CHECK_EQ(byte_at(block), 5);
  CU(cuMemFreeAsync(block, nullptr));
}

CASE(contract_async_mempools_stop_at_their_size) {
  start();
  CUmemPoolProps properties = plain_properties();
  properties.maxSize = 64 * MiB;
  const CUmemoryPool mempool = create_mempool(properties);
  CUdeviceptr block = allocate_async(40 * MiB, nullptr, mempool), refused = 0;
  CHECK_EQ(cuMemAllocFromPoolAsync(&refused, 40 * MiB, mempool, nullptr), CUDA_ERROR_OUT_OF_MEMORY);
  CU(cuMemFree(block));
  allocate_async(40 * MiB, nullptr, mempool);
}

CASE(contract_async_blocks_are_freed_by_the_plain_call_without_a_wait) {
  start();
  const CUdeviceptr block = filled(4 * MiB, 1), kept = filled(4 * MiB, 1);
  const SlowWork work(make_stream(), 3'000);
  CU(cuMemFree(block));
  CHECK(!work.is_done());
  CHECK_EQ(cuMemFreeAsync(kept + 512, nullptr), CUDA_ERROR_INVALID_VALUE);
}

CASE(contract_async_calls_on_a_stream_need_no_current_context) {
  const CUcontext context = start();
  const CUstream stream = make_stream();
  CU(cuCtxSetCurrent(nullptr));
  CU(cuMemFreeAsync(allocate_async(KiB, stream), stream));
  CU(cuCtxSetCurrent(context));
}

CASE(contract_async_blocks_are_on_the_device_of_a_stream_whose_handle_was_anothers) {
  for (const int device : {1, 0, 1}) {
    start(device);
    const CUstream stream = make_stream();
    start(0);
    const CUdeviceptr block = allocate_async(KiB, stream);
    int found = -1;
    CU(cuPointerGetAttribute(&found, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, block));
    CHECK_EQ(found, device);
    CU(cuMemFreeAsync(block, stream));
    CU(cuStreamDestroy(stream));
  }
}

CASE(contract_async_blocks_of_threads_stay_apart) {
  const CUcontext context = start();
  on_threads(4, [&](size_t thread) {
    CU(cuCtxSetCurrent(context));
    const CUstream stream = thread == 0 ? CU_STREAM_PER_THREAD : make_stream();
    for (size_t round = 0; round < 100; ++round) {
      const size_t size = size_t{1} << (round % 23);
      const CUdeviceptr block = allocate_async(size, stream);
      unsigned char byte = 9;
      CU(cuMemsetD8Async(block + size - 1, static_cast<unsigned char>(thread), 1, stream));
      CU(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(&byte), block + size - 1, 1, stream));
      CU(cuMemFreeAsync(block, stream));
      CU(cuStreamSynchronize(stream));
      CHECK_EQ(byte, thread);
    }
  });
}

CASE_WITH(OwnProcess, contract_async_blocks_outlive_a_reset_a_release_and_a_destroy) {
  const size_t sizes[] = {KiB, 3 * KiB, 45 * MiB + 1};
  std::vector<CUdeviceptr> blocks;
  const auto fill_some = [&] {
    for (const size_t size : sizes) blocks.push_back(filled(size, static_cast<unsigned char>(blocks.size() + 1)));
  };
  start();
  fill_some();
  CU(cuDevicePrimaryCtxRelease(0));
  start();
  fill_some();
  CU(cuDevicePrimaryCtxReset(0));
  start();
  const CUcontext own = create_context();
  fill_some();
  CU(cuCtxDestroy(own));
  const CUdeviceptr later = allocate(64 * MiB);
  CU(cuMemsetD8(later, 0, 64 * MiB));
  for (size_t i = 0; i < blocks.size(); ++i) {
    CHECK(byte_at(blocks[i]) == int(i + 1) && byte_at(blocks[i] + sizes[i % 3] - 1) == int(i + 1));
    CU(i % 2 ? cuMemFree(blocks[i]) : cuMemFreeAsync(blocks[i], nullptr));
  }
  CU(cuCtxSynchronize());
  // NVIDIA's driver may go on counting such a block of its own.
  if (pool_of(later)) CHECK_EQ(get(default_mempool(), used), 0u);
}

CASE(pages_serve_async_requests_with_what_plain_calls_have_freed) {
  start_with("limit=64MiB");
  const CUstream stream = make_stream();
  for (const CUmemoryPool mempool : {CUmemoryPool{}, create_mempool(), default_mempool()}) {
    CU(cuMemFree(allocate(40 * MiB)));
    CUdeviceptr block = allocate_async(40 * MiB, stream, mempool), refused = 0;
    CHECK(pool_of(block));
    CHECK_EQ(cuMemAllocAsync(&refused, 40 * MiB, stream), CUDA_ERROR_OUT_OF_MEMORY);
    CU(cuMemFreeAsync(block, stream));
    CHECK_EQ(cuMemFreeAsync(block, stream), CUDA_ERROR_INVALID_VALUE);
  }
}

CASE(pages_leave_captures_and_special_mempools_to_the_driver) {
  start();
  CUmemPoolProps exportable = plain_properties(), host = exportable, managed = exportable;
  exportable.handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  host.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
  managed.allocType = CU_MEM_ALLOCATION_TYPE_MANAGED;
  for (const auto &properties : {exportable, host, managed}) {
    CHECK(!pool_of(allocate_async(KiB, nullptr, create_mempool(properties))));
  }

  const CUstream stream = make_stream();
  const CUdeviceptr earlier = allocate_async(KiB, stream);
  CUgraph graph = nullptr;
  CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CHECK(!pool_of(allocate_async(KiB, stream)));
  CHECK_EQ(cuMemFreeAsync(earlier, stream), CUDA_ERROR_INVALID_VALUE);
  CU(cuStreamEndCapture(stream, &graph));
  CHECK_EQ(get(default_mempool(), used), 2 * KiB);
  CU(cuMemFreeAsync(earlier, stream));

  CU(cuDeviceSetMemPool(0, create_mempool(exportable)));
  CHECK(!pool_of(allocate_async(KiB)));
}

CASE(pages_serve_no_async_request_if_told_not_to) {
  start_with("stream_ordered=false");
  CHECK(pool_of(allocate(KiB)) && !pool_of(allocate_async(KiB)));
}

CASE(pages_that_are_slabs_serve_no_async_request) {
  start_with("pages=slabs");
  CHECK(pool_of(allocate(KiB)) && !pool_of(allocate_async(KiB)));
}

CASE(pages_outlive_a_reset_only_under_async_blocks_and_go_with_those) {
  start();
  const size_t total = really_free_bytes();
  allocate(total / 2);
  const CUdeviceptr first = filled(KiB, 1), second = filled(KiB, 2);
  CU(cuDevicePrimaryCtxReset(0));
  start();
  CHECK_EQ(really_free_bytes(), total - 2 * MiB);
  CU(cuMemFree(first));
  const CUstream stream = make_stream();
  unsigned char byte = 0;
  const SlowWork work(stream);
  CU(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(&byte), second, 1, stream));
  CU(cuMemFreeAsync(second, stream));
  CHECK_EQ(byte, 2);
  CHECK_EQ(really_free_bytes(), total);
}

CASE(pages_outlive_a_reset_under_an_async_block_in_a_view) {
  start_with("limit=64MiB");
  const size_t total = really_free_bytes();
  CUdeviceptr blocks[8];
  for (CUdeviceptr &block : blocks) block = allocate(8 * MiB);
  for (size_t i = 0; i < std::size(blocks); i += 2) CU(cuMemFree(blocks[i]));
  const CUdeviceptr view = filled(24 * MiB, 6);
  gpuarena_stats stats{};
  stats.struct_size = sizeof stats;
  OK(gpuarena_get_stats(pool_of(view), 0, &stats));
  CHECK_EQ(stats.views, 1u);
  CU(cuDevicePrimaryCtxReset(0));
  start();
  CHECK_EQ(really_free_bytes(), total - 24 * MiB);
  for (size_t at = 0; at < 24 * MiB; at += MiB) CHECK_EQ(byte_at(view + at), 6);
  CU(cuMemFree(view));
  CHECK_EQ(really_free_bytes(), total);
}

CASE(pages_stay_idle_beyond_a_quarter_only_for_a_mempool_with_a_threshold_that_has_used_them) {
  start();
  const size_t total = really_free_bytes();
  const CUmemoryPool small = create_mempool();
  set(small, threshold, SIZE_MAX);
  allocate_async(KiB, nullptr, small);
  CHECK_LE(kept_after_a_burst(total), total / 4 + 8 * MiB);
  set(default_mempool(), threshold, SIZE_MAX);
  CHECK_GE(kept_after_a_burst(total), total / 2 - MiB);
  set(default_mempool(), threshold, 0);
  CHECK_GE(really_free_bytes(), total / 4 * 3 - 8 * MiB);
}

CASE(pages_keep_to_the_users_cap_whatever_the_threshold) {
  start_with("max_idle=10%");
  const size_t total = really_free_bytes();
  set(default_mempool(), threshold, SIZE_MAX);
  CHECK_LE(kept_after_a_burst(total), total / 10 + 8 * MiB);
}

CASE(pages_are_trimmed_to_a_size_and_without_waiting_for_a_busy_stream) {
  start();
  const CUstream stream = make_stream();
  const CUdeviceptr block = allocate_async(200 * MiB, stream);
  {
    const SlowWork work(stream, 10'000);
    CU(cuMemFreeAsync(block, stream));
    CU(cuMemPoolTrimTo(default_mempool(), 0));
    CHECK(!work.is_done());
    CHECK_GE(get(default_mempool(), reserved), 200 * MiB);
  }
  CU(cuCtxSynchronize());
  CU(cuMemPoolTrimTo(default_mempool(), 100 * MiB));
  CHECK_EQ(get(default_mempool(), reserved), 100 * MiB);
}

CASE(pages_are_opened_to_a_device_by_a_mempools_access_and_leave_peer_access_to_the_program) {
  const CUcontext peer = start(1), owner = start(0);
  const CUdeviceptr earlier = allocate_async(4 * MiB);
  CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 3}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CHECK_NE(cuMemPoolSetAccess(default_mempool(), &access, 1), CUDA_SUCCESS);
  CU(cuCtxSetCurrent(peer));
  CHECK_NE(cuMemsetD8(earlier, 1, 1), CUDA_SUCCESS);
  access.location.id = 1;
  CU(cuMemPoolSetAccess(default_mempool(), &access, 1));
  CU(cuMemsetD8(earlier, 1, 4 * MiB));
  CU(cuDevicePrimaryCtxReset(0));
  start(0);
  const CUdeviceptr later = allocate_async(4 * MiB);
  CU(cuCtxSetCurrent(peer));
  for (const CUdeviceptr block : {earlier, later}) CU(cuMemsetD8(block, 1, 4 * MiB));
  CU(cuCtxEnablePeerAccess(owner, 0));
}
