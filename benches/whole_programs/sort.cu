// Thrust finds the distinct values of 100 columns of a thousand to 30 million items, and keeps a few of the results.
// Every array and every temporary is allocated afresh. gpuarena serves this program only through the preload.
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>
#include <thrust/unique.h>

#include <array>
#include <cmath>
#include <random>

#include "../cuda_check.hpp"
#include "programs.hpp"

namespace bench {
namespace {

struct Scatter {
  uint32_t range;
  __host__ __device__ uint32_t operator()(uint32_t index) const { return index * 2654435761u % range; }
};

struct Temporaries {
  using value_type = char;

  char *allocate(size_t size) { return static_cast<char *>(memory.allocate(size)); }
  void deallocate(char *block, size_t) { memory.release(block); }

  Memory &memory;
};

using Column = std::shared_ptr<uint32_t>;

Column new_column(Memory &memory, size_t count) {
  return {static_cast<uint32_t *>(memory.allocate(count * sizeof(uint32_t))), [&memory](void *block) { memory.release(block); }};
}

uint64_t sort_columns(Memory &memory) {
  Temporaries temporaries{memory};
  auto policy = thrust::cuda::par(temporaries);
  std::mt19937 random;
  std::array<Column, 8> kept;
  uint64_t digest = 0;
  for (int round = 0; round < 100; ++round) {
    const auto count = static_cast<uint32_t>(1e3 * std::pow(3e4, random() % 1000 / 999.0));
    const Column column = new_column(memory, count);
    uint32_t *items = column.get();
    thrust::tabulate(policy, items, items + count, Scatter{count});
    thrust::sort(policy, items, items + count);
    const size_t distinct = thrust::unique(policy, items, items + count) - items;
    const Column result = kept[random() % kept.size()] = new_column(memory, distinct);
    check(cudaMemcpyAsync(result.get(), items, distinct * sizeof(uint32_t), cudaMemcpyDeviceToDevice));
    digest += thrust::reduce(policy, result.get(), result.get() + distinct, uint64_t{0});
  }
  return digest;
}

}  // namespace

Run thrust_sorts(const std::string &allocator, size_t limit) {
  return [memory = device_memory_of(allocator, limit)] { return sort_columns(*memory); };
}

}  // namespace bench
