// The C++ snippets of the general pages. Each case gives its snippet the names that the page leaves to the reader.
struct Node {
  int value;
};

#include "docs/README/top.h"
#include "docs/cpp/a_pool_on_your_own_allocator.h"
#include "docs/cpp/pinned_memory_for_std_pmr.h"
#include "docs/cpp/top.h"
#include "docs/device-heap/top.h"
#include "docs/host-fallback/top.h"
#include "gpu/kernels.hpp"

namespace {

constexpr int blocks = 2, threads = 32;
const cudaStream_t stream = cudaStreamPerThread;

__global__ void kernel(float* data) { data[0] = 7; }
__global__ void shade(void* image) { *static_cast<float*>(image) = 7; }

template <class T>
T first_of(const void* data) {
  T value{};
  CUDA(cudaDeviceSynchronize());
  CUDA(cudaMemcpy(&value, data, sizeof value, cudaMemcpyDefault));
  return value;
}

}  // namespace

void* my_slabs::allocate(std::size_t size) {
  void* slab = nullptr;
  return cudaMalloc(&slab, size) == cudaSuccess ? slab : nullptr;
}
void my_slabs::deallocate(void* slab, std::size_t) { CUDA(cudaFree(slab)); }

CASE(readme) {
  gpu::require_gpu();
#include "docs/README/top.inc"
  CHECK_EQ(first_of<float>(data.data()), 7);
}

CASE(cpp_top) {
  gpu::require_gpu();
  const cudaStream_t stream = cudaStreamPerThread;
#pragma nv_diag_suppress declared_but_not_referenced
#pragma GCC diagnostic ignored "-Wunused-variable"
#include "docs/cpp/top.inc"
  CHECK_EQ(first_of<float>(input.data()), 7);
  CHECK_EQ(memory.stats().live_blocks, 1);
}

CASE(cpp_pinned_memory) {
  gpu::require_gpu();
  const std::size_t count = 100, bytes = count * sizeof(float);
  void* input = gpuarena::pool::default_pool().allocate(bytes, stream);
  kernel<<<1, 1, 0, stream>>>(static_cast<float*>(input));
#include "docs/cpp/pinned_memory_for_std_pmr.inc"
  CHECK_EQ(first_of<float>(input), 0);
  CHECK_EQ(gpuarena::pool::default_pool().stats(GPUARENA_HOST).live_bytes, bytes);
}

CASE(cpp_own_allocator) {
  gpu::require_gpu();
#include "docs/cpp/a_pool_on_your_own_allocator.inc"
  const gpuarena::buffer data(memory, 4, stream);
  kernel<<<1, 1, 0, stream>>>(data.data<float>());
  CHECK_EQ(first_of<float>(data.data()), 7);
}

CASE(host_fallback) {
  gpu::require_gpu();
  const std::size_t size = 4 * gpuarena::MiB;
#include "docs/host-fallback/top.inc"
  CHECK_EQ(first_of<float>(image), 7);
  void* weights = pool.allocate(size, stream, {0, 0, GPUARENA_KIND_TEXTURE, "weights"});
  CHECK(pool.allocate(size, stream, {0, 0, GPUARENA_KIND_TEXTURE, "cache"}));
  shade<<<1, 1, 0, stream>>>(weights);
#include "docs/host-fallback/lending_the_gpu_out.inc"
  CHECK_EQ(first_of<float>(weights), 7);
  CHECK_EQ(gpuarena::fallback_stats(pool).promoted_bytes, 2 * size);
}

CASE(device_heap) {
  gpu::require_gpu();
  const gpuarena::buffer table(gpuarena::pool::default_pool(), blocks * 256 * sizeof(Node*), stream);
  Node** nodes = table.data<Node*>();
  CUDA(cudaMemset(nodes, 0, table.size()));
#include "docs/device-heap/top.inc"
  CHECK(first_of<Node*>(nodes + blocks * 256 - 1));
}
