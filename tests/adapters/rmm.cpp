// The RMM adapters on the host backend. Built once against each RMM release.
#include <cstring>
#include <rmm/resource_ref.hpp>
#include <rmm/version_config.hpp>
#include <thread>

#include "adapters/throws.hpp"
#include "docs/rmm/on_top_of_an_rmm_resource.h"
#include "docs/rmm/top.h"

using gpuarena::MiB;
using gpuarena::rmm_resource;

namespace {

static_assert(GPUARENA_RMM_HAS_BASE_CLASS == (RMM_VERSION_MAJOR * 100 + RMM_VERSION_MINOR <= 2604));
const char* const small_host = "backend=host,limit=256MiB";

// Through the type-erased reference by which RMM's containers call a resource.
#if RMM_VERSION_MAJOR < 25
void* take(rmm::device_async_resource_ref from, std::size_t size, cudaStream_t on = nullptr) {
  return from.allocate_async(size, 256, on);
}
void give(rmm::device_async_resource_ref to, void* ptr, std::size_t size, cudaStream_t on = nullptr) {
  to.deallocate_async(ptr, size, 256, on);
}
#else
void* take(rmm::device_async_resource_ref from, std::size_t size, cudaStream_t on = nullptr) {
  return from.allocate(cuda::stream_ref(on), size, 256);
}
void give(rmm::device_async_resource_ref to, void* ptr, std::size_t size, cudaStream_t on = nullptr) {
  to.deallocate(cuda::stream_ref(on), ptr, size, 256);
}
#endif

struct holder {
  rmm_resource resource{small_host};
  void* block = take(resource, 100);
  ~holder() { give(resource, block, 100); }
};

// Cases end in _exit, so a run of its own, which only lists them, checks that a resource may go after main.
const auto held_until_exit = std::getenv("HOLD_UNTIL_EXIT") ? std::make_unique<holder>() : nullptr;

}  // namespace

CASE(blocks_are_freed_on_other_threads_and_streams) {
  rmm_resource resource(small_host);
  void* ptr = take(resource, 1024);
  std::memset(ptr, 1, 1000);
  CHECK_EQ(resource.get_pool().stats().live_bytes, 1024);
  std::thread([&] { give(resource, ptr, 1024, cudaStreamPerThread); }).join();
  CHECK_EQ(resource.get_pool().stats().live_bytes, 0);
}

CASE(zero_bytes_give_null) {
  rmm_resource resource(small_host);
  CHECK(take(resource, 0) == nullptr);
  give(resource, nullptr, 0);
}

CASE(exhaustion_is_rmms_out_of_memory_with_our_message) {
  rmm_resource resource(small_host);
  CHECK_THROWS(rmm::out_of_memory, "limit", take(resource, 257 * MiB));
  CHECK_THROWS(rmm::out_of_memory, "", take(resource, std::size_t{1} << 50));
  CHECK(take(resource, 250 * MiB));
}

CASE(a_wrong_free_is_silent_and_changes_nothing) {
  rmm_resource resource(small_host);
  void* ptr = take(resource, 4096);
  give(resource, static_cast<char*>(ptr) + 512, 512);
  CHECK_EQ(resource.get_pool().stats().live_bytes, 4096);
}

CASE(resources_are_equal_when_they_share_a_pool) {
  rmm_resource resource(small_host), copy(resource), other(small_host);
  CHECK(resource == copy && resource != other);
  give(copy, take(resource, 8), 8);
  CHECK_EQ(resource.get_pool().stats().live_blocks, 0);
  CHECK(rmm_resource().get_pool() == gpuarena::pool::default_pool());
}

CASE(a_pool_on_an_rmm_resource_takes_slabs_and_returns_them) {
  rmm_resource upstream(small_host);
  const gpuarena::pool beneath = upstream.get_pool();
  {
    rmm_resource resource(gpuarena::pool_on_rmm(upstream, "backend=host"));
    for (int i = 0; i < 1000; ++i) std::memset(take(resource, 1000), 1, 1000);
    CHECK(beneath.stats().live_bytes >= 1000 * 1000 && beneath.stats().allocations < 10);
    CHECK_THROWS(rmm::out_of_memory, "", take(resource, 257 * MiB));
    CHECK(take(resource, MiB));
  }
  CHECK_EQ(beneath.stats().live_bytes, 0);
}

#if !GPUARENA_RMM_HAS_BASE_CLASS
#include <rmm/device_buffer.hpp>
#include <rmm/mr/cuda_async_memory_resource.hpp>
#include <rmm/mr/per_device_resource.hpp>

#include "gpu/kernels.hpp"

CASE_WITH(OwnProcess, the_page_makes_the_pool_the_current_resource) {
  gpu::require_gpu();
#include "docs/rmm/top.inc"
  const rmm::device_buffer buffer(1024, cuda::stream_ref(cudaStreamLegacy));
  CHECK_EQ(resource.get_pool().stats().live_bytes, 1024);
}

CASE(the_page_puts_a_pool_on_an_rmm_resource) {
  gpu::require_gpu();
#include "docs/rmm/on_top_of_an_rmm_resource.inc"
  CUDA(cudaMemset(take(resource, MiB), 1, MiB));
  CHECK_EQ(resource.get_pool().stats().live_bytes, MiB);
}

static_assert(cuda::mr::resource_with<rmm_resource, cuda::mr::device_accessible>);
static_assert(cuda::mr::resource_with<gpuarena::cuda_resource, cuda::mr::device_accessible>);

CASE(an_owning_copy_outlives_the_resource_and_honours_alignment) {
  cuda::mr::any_resource<cuda::mr::device_accessible> owner{rmm_resource(small_host)};
  CHECK(owner.allocate_sync(8, 256));
  void* ptr = owner.allocate_sync(8, 65536);
  CHECK_EQ(reinterpret_cast<std::uintptr_t>(ptr) % 65536, 0);
  owner.deallocate_sync(ptr, 8, 65536);
  CHECK_THROWS(rmm::bad_alloc, "alignment", rmm_resource(small_host).allocate_sync(8, 3));
}
#endif
