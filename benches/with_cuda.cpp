// The CUDA runtime's two allocators.
#include "cuda_malloc_async.hpp"
#include "workloads.hpp"

namespace bench {
namespace {

struct CudaMalloc : ContenderDefaults {
  static constexpr bool caches = false;

  CudaMalloc(const Session &, size_t) {}

  void *allocate(size_t size, void *) {
    void *pointer;
    check(cudaMalloc(&pointer, size));
    return pointer;
  }
  void deallocate(void *pointer, size_t, void *) { check(cudaFree(pointer)); }
};

}  // namespace

void run_cuda_malloc(const Session &session) { run_workloads<CudaMalloc>(session); }
void run_cuda_malloc_async(const Session &session) { run_workloads<CudaMallocAsync>(session); }

}  // namespace bench
