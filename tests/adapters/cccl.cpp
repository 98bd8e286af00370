// The adapters for the toolkit's own Thrust and libcu++. Thrust's C++ system runs the algorithms on the CPU.
#include <thrust/device_vector.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <gpuarena/cuda_mr.hpp>

#include "adapters/throws.hpp"
#include "docs/thrust/top.h"

using gpuarena::MiB;

CASE(a_vector_with_no_argument_uses_the_default_pool) {
  const auto shared = gpuarena::pool::default_pool();
  {
    const thrust::device_vector<int, gpuarena::thrust_allocator<int>> values(1000, 7), none;
    CHECK_EQ(shared.stats().live_bytes, 4000);
    CHECK_EQ(values[999], 7);
  }
  CHECK_EQ(shared.stats().live_blocks, 0);
}

CASE(a_sort_takes_its_scratch_from_the_pool_and_exhaustion_is_a_bad_alloc) {
  const gpuarena::pool from("backend=host,limit=16MiB");
  gpuarena::thrust_resource resource(from);
  using allocator = thrust::mr::allocator<int, gpuarena::thrust_resource>;
  thrust::device_vector<int, allocator> keys(MiB, allocator(&resource));
  thrust::sequence(keys.begin(), keys.end(), int{MiB}, -1);
  const auto sort = [&] { thrust::sort(gpuarena::thrust_policy(from), keys.begin(), keys.end()); };
  {
    const gpuarena::buffer rest(from, 12 * MiB, nullptr);
    CHECK_THROWS(std::bad_alloc, "limit", sort());
    CHECK_THROWS(std::bad_alloc, "limit", keys.reserve(2 * MiB));
  }
  const auto before = from.stats().allocations;
  sort();
  CHECK(thrust::is_sorted(keys.begin(), keys.end()) && keys.front() == 1);
  CHECK(from.stats().allocations > before);
  CHECK_EQ(from.stats().live_blocks, 1);
}

CASE(the_page_sorts_on_the_default_pool) {
  const std::size_t count = 1000;
  const cudaStream_t stream = nullptr;
#include "docs/thrust/top.inc"
  const gpuarena_stats stats = gpuarena::pool::default_pool().stats();
  CHECK(stats.live_bytes == count * sizeof(int) && stats.deallocations > 0);
}

CASE(the_resource_fits_the_toolkits_cuda_mr) {
  gpuarena::cuda_resource resource("backend=host,limit=16MiB");
  cuda::mr::resource_ref<cuda::mr::device_accessible> erased(resource);
#if CCCL_VERSION < 3001000
  static_assert(cuda::mr::async_resource_with<gpuarena::cuda_resource, cuda::mr::device_accessible>);
  erased.deallocate(erased.allocate(8, 256), 8, 256);
#else
  erased.deallocate_sync(erased.allocate_sync(8, 256), 8, 256);
#endif
  CHECK_EQ(resource.get_pool().stats().deallocations, 1);
  CHECK_THROWS(std::bad_alloc, "limit", resource.allocate_sync(17 * MiB));
}
