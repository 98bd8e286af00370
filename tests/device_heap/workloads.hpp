// What the device heap's tests and its benchmark share. Under nvcc it runs in kernels, and under a plain
// compiler on CPU threads, with a heap on the host backend.
#pragma once

#include <cstring>
#include <gpuarena/device.cuh>
#include <gpuarena/heap.hpp>
#include <thread>
#include <vector>

#ifdef __CUDACC__
#include "gpu/kernels.hpp"
#else
#include "harness/cases.hpp"
#endif

namespace heap_test {

using gpuarena::device_heap;
using gpuarena::device_detail::u32;
using gpuarena::device_detail::u64;
using harness::GiB;
using harness::KiB;
using harness::MiB;

#ifdef __CUDACC__

constexpr bool on_gpu = true;

template <class Body>
__global__ void run_body(u32 count, Body body) {
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread < count) body(thread);
}

// Starts `body(thread)` for each of `count` threads.
template <class Body>
void launch(u32 count, Body body) {
  run_body<<<(count + 255) / 256, 256>>>(count, body);
  CUDA(cudaGetLastError());
}

inline void begin() { gpu::require_gpu(); }
inline void finish() { CUDA(cudaDeviceSynchronize()); }
inline void copy(void *to, const void *from, size_t size) { CUDA(cudaMemcpy(to, from, size, cudaMemcpyDefault)); }

#else

constexpr bool on_gpu = false;

inline std::thread running;

template <class Body>
void launch(u32 count, Body body) {
  running = std::thread([=] {
    constexpr u32 workers = 6;
    harness::on_threads(workers, [=](size_t first) {
      for (u32 thread = static_cast<u32>(first); thread < count; thread += workers) body(thread);
    });
  });
}

inline void begin() {}
inline void finish() { running.join(); }
inline void copy(void *to, const void *from, size_t size) { std::memcpy(to, from, size); }

#endif

template <class Body>
void run(u32 count, Body body) {
  launch(count, body);
  finish();
}

inline gpuarena::pool new_pool(const std::string &more = "") {
  begin();
  return gpuarena::pool(harness::pool_options() + (more.empty() ? "" : "," + more));
}

// Zeroed device memory, from a pool of its own so that it shows in no statistics under test.
template <class T>
class Array {
 public:
  explicit Array(size_t count) : buffer_(new_pool(), count * sizeof(T), gpuarena::stream::none()) {
    copy(data(), std::vector<T>(count).data(), buffer_.size());
  }

  T *data() const { return buffer_.data<T>(); }

  std::vector<T> fetch() const {
    std::vector<T> all(buffer_.size() / sizeof(T));
    copy(all.data(), data(), buffer_.size());
    return all;
  }

 private:
  gpuarena::buffer buffer_;
};

GPUARENA_ANYWHERE inline u64 mix(u64 value) {
  value = (value ^ value >> 31) * 0x9e3779b97f4a7c15ull;
  value = (value ^ value >> 29) * 0xbf58476d1ce4e5b9ull;
  return value ^ value >> 32;
}

GPUARENA_ANYWHERE inline void tally(u64 *counter, u64 count = 1) { gpuarena::device_detail::fetch_add(counter, count); }

// A block whose words follow from its seed: all of them, or every `stride`th and the last.
struct Stamped {
  u64 *words;
  u32 count, seed;

  GPUARENA_ANYWHERE void write(u32 stride) const {
    for (u32 i = 0; i < count; i += stride) words[i] = u64{seed} << 32 | i;
    words[count - 1] = u64{seed} << 32 | (count - 1);
  }

  GPUARENA_ANYWHERE bool is_intact(u32 stride) const {
    bool intact = words[count - 1] == (u64{seed} << 32 | (count - 1));
    for (u32 i = 0; i < count; i += stride) intact &= words[i] == (u64{seed} << 32 | i);
    return intact;
  }
};

// Each step frees a random one of a thread's blocks and allocates another. The blocks change threads every round.
class Churn {
 public:
  static constexpr u32 slots_per_thread = 4, ends_only = 1 << 30;

  Churn(const gpuarena::heap &heap, u32 threads, u32 largest, u32 stride)
      : heap_(heap), threads_(threads), largest_(largest), stride_(stride), slots_(size_t{threads} * slots_per_thread) {}

  void launch_round(u32 steps) {
    const device_heap heap = heap_.handle();
    const u32 threads = threads_, largest = largest_, stride = stride_, round = ++round_;
    Stamped *slots = slots_.data();
    u64 *faults = faults_.data();
    launch(threads, [=] GPUARENA_ANYWHERE(u32 thread) {
      for (u32 step = 0; step < steps; ++step) {
        const u64 random = mix(mix(u64{round} << 32 | thread) + step);
        Stamped &slot = slots[(thread + round * 37) % threads * slots_per_thread + random % slots_per_thread];
        if (slot.words && !slot.is_intact(stride)) tally(faults);
        heap.deallocate(slot.words);
        const u32 size = 16 + static_cast<u32>(random >> 8) % (largest - 15);
        slot = {static_cast<u64 *>(heap.allocate(size)), size / 8, static_cast<u32>(random >> 32)};
        slot.words ? slot.write(stride) : tally(faults + 1);
      }
    });
  }

  void round(u32 steps) {
    launch_round(steps);
    finish();
  }

  void free_all() {
    const device_heap heap = heap_.handle();
    const u32 stride = stride_;
    Stamped *slots = slots_.data();
    u64 *faults = faults_.data();
    run(threads_ * slots_per_thread, [=] GPUARENA_ANYWHERE(u32 index) {
      if (slots[index].words && !slots[index].is_intact(stride)) tally(faults);
      heap.deallocate(slots[index].words);
      slots[index].words = nullptr;
    });
  }

  u64 damaged() const { return faults_.fetch()[0]; }
  u64 refused() const { return faults_.fetch()[1]; }

 private:
  const gpuarena::heap &heap_;
  u32 threads_, largest_, stride_, round_ = 0;
  Array<Stamped> slots_;
  Array<u64> faults_{2};
};

// Each thread allocates one block, stamps it, and verifies and frees it after a moment.
class Crowd {
 public:
  explicit Crowd(const gpuarena::heap &heap) : heap_(heap) {}

  void launch_visit(u32 threads, size_t size) {
    const device_heap heap = heap_.handle();
    u64 *faults = faults_.data();
    launch(threads, [=] GPUARENA_ANYWHERE(u32 thread) {
      const Stamped block{static_cast<u64 *>(heap.allocate(size)), static_cast<u32>(size / 8), thread};
      if (!block.words) return tally(faults);
      block.write(Churn::ends_only);
      gpuarena::device_detail::pause(1000);
      // Without it, the compiler would compare the stamps with themselves.
      gpuarena::device_detail::full_fence();
      if (!block.is_intact(Churn::ends_only)) tally(faults);
      heap.deallocate(block.words);
    });
  }

  // Counts the blocks that were refused or damaged.
  u64 faults() const { return faults_.fetch()[0]; }

 private:
  const gpuarena::heap &heap_;
  Array<u64> faults_{1};
};

// Each thread keeps its blocks in a list that runs through them.
class Hoard {
 public:
  Hoard(const gpuarena::heap &heap, u32 threads) : heap_(heap), threads_(threads), heads_(threads) {}

  // Until the heap refuses, or each thread has `most` more.
  void launch_take(size_t size, u32 most = ~0u) {
    const device_heap heap = heap_.handle();
    void **heads = heads_.data();
    u64 *count = count_.data();
    launch(threads_, [=] GPUARENA_ANYWHERE(u32 thread) {
      u32 taken = 0;
      for (void *block; taken < most && (block = heap.allocate(size)); ++taken) {
        *static_cast<void **>(block) = heads[thread];
        heads[thread] = block;
      }
      if (taken != 0) tally(count, taken);
    });
  }

  // Returns how many blocks there are now.
  u64 take(size_t size, u32 most = ~0u) {
    launch_take(size, most);
    finish();
    return count();
  }

  // Up to `most` of each thread's.
  void give_back(u32 most = ~0u) {
    const device_heap heap = heap_.handle();
    void **heads = heads_.data();
    u64 *count = count_.data();
    run(threads_, [=] GPUARENA_ANYWHERE(u32 thread) {
      u32 given = 0;
      for (void *block; given < most && (block = heads[thread]); ++given) {
        heads[thread] = *static_cast<void **>(block);
        heap.deallocate(block);
      }
      if (given != 0) tally(count, u64{0} - given);
    });
  }

  u64 count() const { return count_.fetch()[0]; }

 private:
  const gpuarena::heap &heap_;
  u32 threads_;
  Array<void *> heads_;
  Array<u64> count_{1};
};

}  // namespace heap_test
