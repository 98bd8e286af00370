// The device heap's figures, beside their targets. A wrong result fails a case; a missed target does not.
#include <sys/resource.h>

#include <algorithm>
#include <cstdio>

#include "../loops.hpp"
#include "device_heap/workloads.hpp"

using namespace heap_test;
using namespace std::chrono_literals;

namespace {

constexpr u32 million = 1 << 20;

const char *verdict(bool met) { return met ? "met" : "MISSED"; }

// Seconds on the GPU for what `launch` queues.
template <class Launch>
double gpu_seconds(Launch launch) {
  cudaEvent_t start, end;
  CUDA(cudaEventCreate(&start));
  CUDA(cudaEventCreate(&end));
  CUDA(cudaEventRecord(start));
  launch();
  CUDA(cudaEventRecord(end));
  finish();
  float milliseconds = 0;
  CUDA(cudaEventElapsedTime(&milliseconds, start, end));
  CUDA(cudaEventDestroy(start));
  CUDA(cudaEventDestroy(end));
  return milliseconds / 1e3;
}

struct BuiltIn {
  __device__ void *allocate(size_t size) const { return malloc(size); }
  __device__ void deallocate(void *block) const { free(block); }
};

// The floor: one atomic a warp, and no free.
struct Bump {
  char *memory;
  u64 *used;

  __device__ void *allocate(size_t size) const {
    const u32 lane = threadIdx.x % 32;
    const u64 first = __shfl_sync(~0u, lane == 0 ? atomicAdd(used, u64{32} * size) : 0, 0);
    return memory + (first + lane * size) % (u64{256} << 20);
  }
  __device__ void deallocate(void *) const {}
};

template <class Heap>
__global__ void allocate_each(Heap heap, void **blocks, size_t size) {
  blocks[blockIdx.x * blockDim.x + threadIdx.x] = heap.allocate(size);
}

template <class Heap>
__global__ void free_each(Heap heap, void **blocks) {
  heap.deallocate(blocks[blockIdx.x * blockDim.x + threadIdx.x]);
}

// In billions a second.
struct Rates {
  double allocations, frees;
};

template <class Heap>
Rates rates(Heap heap, size_t size, int warm_rounds, int rounds) {
  const Array<void *> blocks(million);
  std::vector<double> allocating, freeing;
  for (int round = -warm_rounds; round < rounds; ++round) {
    const double first = gpu_seconds([&] { allocate_each<<<million / 256, 256>>>(heap, blocks.data(), size); });
    const double second = gpu_seconds([&] { free_each<<<million / 256, 256>>>(heap, blocks.data()); });
    if (round < 0) continue;
    allocating.push_back(million / first / 1e9);
    freeing.push_back(million / second / 1e9);
  }
  std::vector<void *> last = blocks.fetch();
  std::sort(last.begin(), last.end());
  CHECK(last[0] != nullptr && std::adjacent_find(last.begin(), last.end()) == last.end());
  return {bench::quantile(allocating, 0.5), bench::quantile(freeing, 0.5)};
}

double cpu_seconds() {
  rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_utime.tv_sec + usage.ru_stime.tv_sec + (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1e6;
}

}  // namespace

CASE(a_million_threads_allocate_and_free) {
  const gpuarena::pool pool = new_pool();
  const gpuarena::buffer memory(pool, 256 * MiB, nullptr);
  const Array<u64> used(1);
  for (const size_t size : {16, 64, 256}) {
    const gpuarena::heap heap(pool);
    const Rates ours = rates(device_heap(heap.handle()), size, 3, 9), bump = rates(Bump{memory.data<char>(), used.data()}, size, 1, 9);
    OK(gpuarena_heap_check(heap.get()));
    std::printf("  %3zu B: %.1f G allocations/s (>=10 %s), %.1f G frees/s (>=5 %s), %zu MiB held; bump pointer %.1f G/s\n", size,
                ours.allocations, verdict(ours.allocations >= 10), ours.frees, verdict(ours.frees >= 5),
                heap.stats().held_bytes / MiB, bump.allocations);
  }
}

CASE(mixed_sizes_from_16_bytes_to_4_kib) {
  constexpr u32 threads = 1 << 18, steps = 16;
  const gpuarena::heap heap(new_pool());
  // Writing and reading every word costs more than the calls do.
  for (const u32 stride : {Churn::ends_only, 1u}) {
    Churn churn(heap, threads, 4 * KiB, stride);
    std::vector<double> rates;
    std::printf("  %s verified; MiB held by round:", stride == 1 ? "every word" : "both ends");
    for (int round = 0; round < (stride == 1 ? 4 : 24); ++round) {
      const double seconds = gpu_seconds([&] { churn.launch_round(steps); });
      if (round >= 2) rates.push_back(2.0 * threads * steps / seconds / 1e9);
      if (round % 4 == 3) std::printf(" %zu", heap.stats().held_bytes / MiB);
    }
    const double rate = bench::quantile(rates, 0.5);
    std::printf(", %zu live; %.2f G calls/s (>=1 %s)\n", heap.stats().live_bytes / MiB, rate, verdict(rate >= 1));
    churn.free_all();
    CHECK_EQ(churn.damaged() + churn.refused(), 0u);
  }
}

CASE(one_kernel_grows_a_heap_from_2_mib_to_8_gib) {
  const gpuarena::heap heap(new_pool(), {0, 2 * MiB});
  Hoard hoard(heap, million);
  hoard.take(KiB, 0);
  const bench::Stopwatch watch;
  const u64 blocks = hoard.take(KiB, 8);
  const double seconds = watch.seconds();
  const gpuarena_heap_stats stats = heap.stats();
  std::printf("  %.0f ms for 8 GiB in blocks of 1 KiB; %zu MiB held, %zu requests\n", seconds * 1e3, stats.held_bytes / MiB, stats.requests);
  OK(gpuarena_heap_check(heap.get()));
  CHECK_EQ(blocks * KiB, 8 * GiB);
}

CASE(round_trip_of_a_request_that_the_host_serves) {
  constexpr u32 trips = 4000;
  const gpuarena::heap owner(new_pool());
  for (const u32 warps : {1, 8}) {
    const Array<u64> array(warps * trips);
    u64 *times = array.data();
    const device_heap heap = owner.handle();
    run(warps * 32, [=] GPUARENA_ANYWHERE(u32 thread) {
      for (u32 trip = 0; thread % 32 == 0 && trip < trips; ++trip) {
        const u64 start = gpuarena::device_detail::nanoseconds();
        void *block = heap.allocate(64 * KiB);
        times[thread / 32 * trips + trip] = gpuarena::device_detail::nanoseconds() - start;
        heap.deallocate(block);
      }
    });
    OK(gpuarena_heap_check(owner.get()));
    const std::vector<u64> all = array.fetch();
    const double median = bench::quantile({all.begin(), all.end()}, 0.5) / 1e3, slow = bench::quantile({all.begin(), all.end()}, 0.99) / 1e3;
    std::printf("  %u asking: median %.1f us (<=10 %s), 99th percentile %.1f us\n", warps, median, verdict(median <= 10), slow);
  }
}

CASE(a_crowd_of_threads_allocates_and_frees_large_blocks) {
  for (const auto &[threads, size] : {std::pair{1u << 14, 40 * KiB}, {1u << 16, 40 * KiB}, {1u << 18, 40 * KiB}, {1u << 18, 256 * KiB}}) {
    const gpuarena::heap heap(new_pool());
    Crowd crowd(heap);
    std::vector<double> times(5);
    for (double &time : times) time = 1e3 * gpu_seconds([&, threads = threads, size = size] { crowd.launch_visit(threads, size); });
    OK(gpuarena_heap_check(heap.get()));
    CHECK_EQ(crowd.faults(), 0u);
    const double median = bench::quantile(times, 0.5), target = 50.0 * threads / 65536;
    std::printf("  %6u threads, %3zu KiB: median %.1f ms (<%g %s), %.1f cold; at most %zu MiB held\n", threads, size / KiB, median,
                target, verdict(median < target), times[0], heap.stats().peak_held_bytes / MiB);
  }
}

CASE(share_of_a_limit_of_1_gib_that_is_handed_out) {
  const gpuarena::heap heap(new_pool(), {GiB});
  for (const size_t size : {size_t{16}, KiB, 32 * KiB, MiB}) {
    const double share = 100.0 * static_cast<double>(Hoard(heap, 1 << 16).take(size) * size) / GiB;
    std::printf("  %zu B: %.1f%% (>=95 %s)\n", size, share, verdict(share >= 95));
    heap.reset();
  }
}

CASE(the_service_with_nothing_to_do) {
  const gpuarena::heap heap(new_pool());
  std::this_thread::sleep_for(200ms);
  const double before = cpu_seconds();
  std::this_thread::sleep_for(2s);
  const double percent = (cpu_seconds() - before) / 2 * 100;
  std::printf("  %.2f%% of a core for the whole process (<1 %s)\n", percent, verdict(percent < 1));
}

// Its heap can be sized only before the first kernel that uses it.
CASE_WITH(Alone, the_built_in_malloc) {
  begin();
  CUDA(cudaDeviceSetLimit(cudaLimitMallocHeapSize, GiB));
  for (const size_t size : {16, 64, 256}) {
    const Rates built_in = rates(BuiltIn{}, size, size == 16, 1);
    std::printf("  %3zu B: %.4f G allocations/s, %.4f G frees/s\n", size, built_in.allocations, built_in.frees);
  }
}
