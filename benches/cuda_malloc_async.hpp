// cudaMallocAsync as a contender.
#pragma once

#include "cuda_check.hpp"
#include "session.hpp"

namespace bench {

// A pool of its own, which never gives memory back.
class CudaMallocAsync : public ContenderDefaults {
 public:
  CudaMallocAsync(const Session &, size_t limit) : CudaMallocAsync(limit) {}
  explicit CudaMallocAsync(size_t limit) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.maxSize = limit;
    check(cudaMemPoolCreate(&pool_, &properties));
    uint64_t threshold = UINT64_MAX;
    check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &threshold));
  }
  CudaMallocAsync(const CudaMallocAsync &) = delete;
  ~CudaMallocAsync() {
    cudaDeviceSynchronize();
    cudaMemPoolDestroy(pool_);
  }

  void *allocate(size_t size, void *stream) {
    void *pointer;
    check(cudaMallocFromPoolAsync(&pointer, size, pool_, static_cast<cudaStream_t>(stream)));
    return pointer;
  }
  void deallocate(void *pointer, size_t, void *stream) {
    check(cudaFreeAsync(pointer, static_cast<cudaStream_t>(stream)));
  }
  std::optional<size_t> peak_held() {
    uint64_t bytes = 0;
    check(cudaMemPoolGetAttribute(pool_, cudaMemPoolAttrReservedMemHigh, &bytes));
    return bytes;
  }

 private:
  cudaMemPool_t pool_ = nullptr;
};

}  // namespace bench
