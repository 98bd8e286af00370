// The O2 adapter on a GPU, and its speed beside an allocator that asks the runtime for every block.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>

#include "o2_baseline.hpp"
#include "o2_frame.hpp"

using namespace frameworks;

namespace {

struct Runtime {
  void* allocate(size_t size, bool pinned) {
    void* ptr = nullptr;
    CUDA(pinned ? cudaHostAlloc(&ptr, size, cudaHostAllocPortable) : cudaMalloc(&ptr, size));
    return ptr;
  }
  void wait() {}
  void release(void* ptr, bool pinned) { CUDA(pinned ? cudaFreeHost(ptr) : cudaFree(ptr)); }
};

template <class Action>
double microseconds(Action action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

// Of `rounds` results, after a third as many to warm up.
template <class Measure>
double median(size_t rounds, Measure measure) {
  for (size_t i = 0; i < (rounds + 2) / 3; ++i) measure();
  std::vector<double> results(rounds);
  std::generate(results.begin(), results.end(), measure);
  std::sort(results.begin(), results.end());
  return results[rounds / 2];
}

// Prints `measure(allocator, rounds)` for the runtime, which gets fewer rounds, and for both modes of the adapter.
template <class Measure>
void compare(const char* title, size_t slow_rounds, size_t rounds, Measure measure) {
  Baseline runtime(Runtime{});
  const double baseline = measure(runtime, slow_rounds);
  std::printf("%s\n  %-28s %10.1f\n", title, "cudaMalloc, cudaHostAlloc", baseline);
  for (const bool waits : {true, false}) {
    Adapter adapter(waits ? "backend=cuda" : "backend=cuda,free_waits=false");
    const double ours = measure(adapter, rounds);
    std::printf("  %-28s %10.1f  %7.1f times as fast\n", waits ? "gpuarena, default (waits)" : "gpuarena, free_waits=false",
                ours, baseline / ours);
    CHECK_EQ(adapter.get_pool().stats().live_blocks + adapter.get_pool().stats(GPUARENA_HOST).live_blocks, 0u);
  }
}

}  // namespace

CASE_WITH(Alone, o2_speed_of_a_frames_allocator_calls) {
  require_gpu();
  size_t calls = 0;
  compare("us for the allocator calls of a frame (target: 100 times, by default)", 9, 201, [&](its_base& allocator, size_t rounds) {
    Frames frames(allocator, nullptr);
    frames.run_one();
    calls = frames.calls();
    return median(rounds, [&] { return microseconds([&] { frames.run_one(); }); });
  });
  std::printf("  a frame makes %zu calls\n", calls);
}

CASE_WITH(Alone, o2_frames_keep_every_byte_waiting_and_fencing) {
  const Work work;
  compare("us for a whole frame, with kernels that verify every block", 9, 51, [&](its_base& allocator, size_t rounds) {
    Frames frames(allocator, &work);
    return median(rounds, [&] {
      return microseconds([&] {
        frames.run_one();
        work.kernels.expect_intact();
      });
    });
  });
}

CASE_WITH(Alone, o2_speed_of_popping_10000_blocks) {
  require_gpu();
  constexpr size_t blocks = 10000;
  compare("ns per block to pop a scope of 10,000 (target: at most 50)", 3, 21, [](its_base& allocator, size_t rounds) {
    return median(rounds, [&] {
      allocator.pushTagOnStack(1);
      for (size_t i = 0; i < blocks; ++i) allocator.allocate(4 + i * 97 % (16 * KiB), o2_gpu | o2_stack);
      return microseconds([&] { allocator.popTagOffStack(1); }) * 1000 / blocks;
    });
  });
}

CASE(o2_free_and_pop_wait_for_the_gpu_unless_told_to_fence) {
  const Work work;
  for (const bool waits : {true, false}) {
    Adapter adapter(waits ? "backend=cuda" : "backend=cuda,free_waits=false");
    for (const bool pops : {true, false}) {
      adapter.pushTagOnStack(1);
      const Block block{adapter.allocate(MiB, pops ? o2_gpu | o2_stack : o2_gpu), MiB, 1};
      work.kernels.hold(block, work.streams[0], waits ? 50 : 5000);
      pops ? adapter.popTagOffStack(1) : adapter.deallocate(static_cast<char*>(block.pointer), block.size);
      CHECK_EQ(work.kernels.is_holding(), !waits);
      work.kernels.release_after(work.streams[1]);
      work.kernels.expect_intact();
      adapter.releaseAll();
    }
  }
}

CASE_WITH(Alone, o2_held_bytes_stop_growing_while_the_host_runs_ahead) {
  const Work work;
  Adapter adapter("backend=cuda,free_waits=false");
  const gpuarena::pool pool = adapter.get_pool();
  Frames frames(adapter, &work);
  const Stream brake;
  cudaEvent_t started = nullptr;
  CUDA(cudaEventCreateWithFlags(&started, cudaEventDisableTiming));

  size_t ahead = 0;
  std::vector<uint64_t> held;
  for (int frame = 1; frame <= 1000; ++frame) {
    // The GPU begins a frame only every 3 ms, which is longer than the host takes to queue one.
    CUDA(cudaLaunchHostFunc(brake, [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(3)); }, nullptr));
    CUDA(cudaEventRecord(started, brake));
    for (const Stream& stream : work.streams) CUDA(cudaStreamWaitEvent(stream, started));
    frames.run_one();
    ahead += cudaEventQuery(started) == cudaErrorNotReady;
    if (frame % 250 == 0) {
      const gpuarena_stats device = pool.stats(), pinned = pool.stats(GPUARENA_HOST);
      std::printf("  frame %4d: peak live and held MiB are %zu and %zu on the device, %zu and %zu pinned\n", frame,
                  device.peak_live_bytes / MiB, device.peak_held_bytes / MiB, pinned.peak_live_bytes / MiB,
                  pinned.peak_held_bytes / MiB);
      held.push_back(device.peak_held_bytes + pinned.peak_held_bytes);
    }
  }
  work.kernels.expect_intact();
  CUDA(cudaEventDestroy(started));
  std::printf("  %zu of 1000 frames were queued whole before the GPU began them\n", ahead);
  CHECK_GE(ahead, 1u);
  // Steady growth would double it, and sizes that vary may add a little.
  CHECK_LE(held[3], held[1] + held[1] / 8);
}
