#include <map>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pinned_host_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <unordered_map>

#include "../cuda_malloc_async.hpp"
#include "programs.hpp"

namespace bench {
namespace {

// cudaMalloc has no limit to set, so this counts the driver's 2 MiB pages that live blocks touch.
class CudaMalloc {
 public:
  explicit CudaMalloc(size_t limit) : limit_(limit) {}

  void *allocate(size_t size, void *) {
    void *block = nullptr;
    check(cudaMalloc(&block, size));
    count(block, size, 1);
    if (users_.size() * page <= limit_) return block;
    deallocate(block, size, nullptr);
    throw std::bad_alloc();
  }
  void deallocate(void *block, size_t size, void *) {
    count(block, size, -1);
    check(cudaFree(block));
  }

 private:
  static constexpr size_t page = 2 * MiB;

  void count(void *block, size_t size, int change) {
    const auto start = reinterpret_cast<uintptr_t>(block);
    for (uintptr_t number = start / page; limit_ != 0 && number * page < start + size; ++number) {
      if ((users_[number] += change) == 0) users_.erase(number);
    }
  }

  size_t limit_;
  std::map<uintptr_t, int> users_;
};

struct CudaHostAlloc {
  void *allocate(size_t size, void *) {
    void *block = nullptr;
    check(cudaHostAlloc(&block, size, cudaHostAllocPortable));
    return block;
  }
  void deallocate(void *block, size_t, void *) { check(cudaFreeHost(block)); }
};

struct RmmPool {
  void *allocate(size_t size, void *) { return pool.allocate(stream, size, rmm::CUDA_ALLOCATION_ALIGNMENT); }
  void deallocate(void *block, size_t size, void *) { pool.deallocate(stream, block, size, rmm::CUDA_ALLOCATION_ALIGNMENT); }

  rmm::mr::pool_memory_resource pool;
  cuda::stream_ref stream{cudaStream_t{}};
};

template <class Allocator>
class MemoryOf final : public Memory {
 public:
  template <class... Arguments>
  explicit MemoryOf(Arguments... arguments) : allocator_{arguments...} {}
  ~MemoryOf() override {
    for (const auto &[block, size] : sizes_) allocator_.deallocate(block, size, nullptr);
  }

  void *allocate(size_t size) override {
    void *block = allocator_.allocate(size, nullptr);
    sizes_[block] = size;
    return block;
  }
  void release(void *block) override { allocator_.deallocate(block, sizes_.extract(block).mapped(), nullptr); }

 private:
  Allocator allocator_;
  std::unordered_map<void *, size_t> sizes_;
};

}  // namespace

// RMM's pools start with all that the programs need, since they are quickest and tightest in one piece.
std::shared_ptr<Memory> device_memory_of(const std::string &allocator, size_t limit) {
  if (allocator == "cudaMalloc") return std::make_shared<MemoryOf<CudaMalloc>>(limit);
  if (allocator == "cudaMallocAsync") return std::make_shared<MemoryOf<CudaMallocAsync>>(limit);
  if (allocator != "rmm-pool") throw std::runtime_error("unknown allocator '" + allocator + "'");
  const size_t size = limit != 0 ? limit : 2 * GiB;
  return std::make_shared<MemoryOf<RmmPool>>(rmm::mr::pool_memory_resource(rmm::mr::cuda_memory_resource{}, size, size));
}

std::shared_ptr<Memory> pinned_memory_of(const std::string &allocator) {
  if (allocator == "cudaMalloc") return std::make_shared<MemoryOf<CudaHostAlloc>>();
  return std::make_shared<MemoryOf<RmmPool>>(rmm::mr::pool_memory_resource(rmm::mr::pinned_host_memory_resource{}, 32 * MiB));
}

}  // namespace bench
