// Atomics, warps and time, for a GPU thread and for a CPU thread. A CPU thread is a warp of one.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <time.h>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "The device heap needs compute capability 7.0, whose threads can wait for others in their own warp"
#endif

#ifdef __CUDACC__
#define GPUARENA_ANYWHERE __host__ __device__
// For rare paths, which would otherwise be copied into every call in every kernel.
#define GPUARENA_RARELY __host__ __device__ __noinline__
#else
#define GPUARENA_ANYWHERE
#define GPUARENA_RARELY
#endif

namespace gpuarena::device_detail {

using u32 = unsigned;
using u64 = unsigned long long;

// A `Group` of one lane.
struct Alone {
  GPUARENA_ANYWHERE explicit Alone(u64) {}
  GPUARENA_ANYWHERE u32 size() const { return 1; }
  GPUARENA_ANYWHERE u32 rank() const { return 0; }
  template <class T> GPUARENA_ANYWHERE T from_leader(T value) const { return value; }
  GPUARENA_ANYWHERE void sync() const {}
  GPUARENA_ANYWHERE u32 united(u32 bits) const { return bits; }
};

// On a GPU the accesses are relaxed, and the fences order them. On a CPU they are sequentially consistent,
// which leaves the fences nothing to do.
#ifdef __CUDA_ARCH__

#define GPUARENA_PRIMITIVE __device__ __forceinline__

template <class T> GPUARENA_PRIMITIVE T load(const T *at) { return *static_cast<const volatile T *>(at); }
template <class T> GPUARENA_PRIMITIVE void store(T *at, T value) { *static_cast<volatile T *>(at) = value; }
template <class T> GPUARENA_PRIMITIVE T fetch_add(T *at, T value) { return atomicAdd(at, value); }
template <class T> GPUARENA_PRIMITIVE T fetch_or(T *at, T bits) { return atomicOr(at, bits); }
template <class T> GPUARENA_PRIMITIVE T fetch_and(T *at, T bits) { return atomicAnd(at, bits); }
template <class T> GPUARENA_PRIMITIVE bool replace(T *at, T from, T to) { return atomicCAS(at, from, to) == from; }

// Taking a block and giving one up, each with half a fence.
GPUARENA_PRIMITIVE u32 acquire_bits(u32 *at, u32 bits) {
  asm volatile("atom.acquire.gpu.or.b32 %0, [%1], %0;" : "+r"(bits) : "l"(at) : "memory");
  return bits;
}

GPUARENA_PRIMITIVE u32 release_bits(u32 *at, u32 bits) {
  bits = ~bits;
  asm volatile("atom.release.gpu.and.b32 %0, [%1], %0;" : "+r"(bits) : "l"(at) : "memory");
  return bits;
}

// Orders everything, also a store before a load.
GPUARENA_PRIMITIVE void full_fence() { __threadfence(); }
// Passes memory from one thread of the device to another, or by way of the host.
GPUARENA_PRIMITIVE void handover_fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
GPUARENA_PRIMITIVE void host_fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

GPUARENA_PRIMITIVE u32 count_bits(u64 bits) { return __popcll(bits); }
GPUARENA_PRIMITIVE u32 floor_log2(u32 value) { return 31 - __clz(value); }

GPUARENA_PRIMITIVE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

GPUARENA_PRIMITIVE void pause(u32 ns) { __nanosleep(ns); }

GPUARENA_PRIMITIVE u32 lane() {
  u32 lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Spreads the running warps evenly over the residues of any power of two.
GPUARENA_PRIMITIVE u32 warp_number() {
  u32 multiprocessor, warp;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(multiprocessor));
  asm volatile("mov.u32 %0, %%warpid;" : "=r"(warp));
  return multiprocessor * 67 + warp;
}

// The lanes that arrive together with the same key. Every one of them makes the same calls on it.
class Group {
 public:
  // The lane's own bit is set already. Without it, nvcc 13.0 takes the mask for a key that all lanes share to be the
  // same in all lanes that run together. But groups that arrived apart can join while their leaders wait, and a
  // shuffle then checks only the first group's mask: other lanes read nonsense, and hang.
  GPUARENA_PRIMITIVE explicit Group(u64 key) : lanes_(__match_any_sync(__activemask(), key) | 1u << lane()) {}

  GPUARENA_PRIMITIVE u32 size() const { return __popc(lanes_); }
  // The leader's is 0.
  GPUARENA_PRIMITIVE u32 rank() const { return __popc(lanes_ & ((1u << lane()) - 1)); }
  template <class T> GPUARENA_PRIMITIVE T from_leader(T value) const { return __shfl_sync(lanes_, value, __ffs(lanes_) - 1); }
  // Orders the members' accesses, so that the leader's fence serves them all.
  GPUARENA_PRIMITIVE void sync() const { __syncwarp(lanes_); }

  GPUARENA_PRIMITIVE u32 united(u32 bits) const {
#if __CUDA_ARCH__ >= 800
    return __reduce_or_sync(lanes_, bits);
#else
    u32 all = 0;
    for (u32 rest = lanes_; rest != 0; rest &= rest - 1) all |= __shfl_sync(lanes_, bits, __ffs(rest) - 1);
    return all;
#endif
  }

 private:
  u32 lanes_;
};

#undef GPUARENA_PRIMITIVE

#else

template <class T> T load(const T *at) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); }
template <class T> void store(T *at, T value) { __atomic_store_n(at, value, __ATOMIC_SEQ_CST); }
template <class T> T fetch_add(T *at, T value) { return __atomic_fetch_add(at, value, __ATOMIC_SEQ_CST); }
template <class T> T fetch_or(T *at, T bits) { return __atomic_fetch_or(at, bits, __ATOMIC_SEQ_CST); }
template <class T> T fetch_and(T *at, T bits) { return __atomic_fetch_and(at, bits, __ATOMIC_SEQ_CST); }
template <class T> bool replace(T *at, T from, T to) { return __sync_bool_compare_and_swap(at, from, to); }

inline u32 acquire_bits(u32 *at, u32 bits) { return fetch_or(at, bits); }
inline u32 release_bits(u32 *at, u32 bits) { return fetch_and(at, ~bits); }

inline void full_fence() {}
inline void handover_fence() {}
inline void host_fence() {}

inline u32 count_bits(u64 bits) { return static_cast<u32>(__builtin_popcountll(bits)); }
inline u32 floor_log2(u32 value) { return static_cast<u32>(31 - __builtin_clz(value)); }

inline u64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return static_cast<u64>(now.tv_sec) * 1000000000 + static_cast<u64>(now.tv_nsec);
}

// The thread that is waited for may need this core. Yielding would cost a whole time slice on a busy machine.
inline void pause(u32 ns) {
  const timespec time{0, static_cast<long>(ns)};
  if (ns >= 2000) return static_cast<void>(nanosleep(&time, nullptr));
  for (const u64 start = nanoseconds(); nanoseconds() - start < ns;) continue;
}

inline u32 lane() { return 0; }

inline u32 warp_number() {
  static u32 next = 0;
  static thread_local const u32 number = fetch_add(&next, 1u);
  return number;
}

struct Group : Alone {
  using Alone::Alone;
};

#endif

// The position of set bit number `n`, counted from 0.
GPUARENA_ANYWHERE inline u32 nth_bit(u64 bits, u32 n) {
  u32 position = 0;
  for (u32 width = 32; width != 0; width /= 2) {
    const u32 below = count_bits(bits >> position & ((u64{1} << width) - 1));
    if (n >= below) {
      n -= below;
      position += width;
    }
  }
  return position;
}

// Keeps threads that search at the same time apart.
class Dice {
 public:
  GPUARENA_ANYWHERE Dice() : state_((warp_number() * 32 + lane() + 1) * 0x9e3779b9u) {}

  GPUARENA_ANYWHERE u32 below(u32 bound) {
    state_ = (state_ ^ state_ >> 15) * 0x2c1b3c6du + 0x297a2d39u;
    return static_cast<u32>(u64{state_} * bound >> 32);
  }

  GPUARENA_ANYWHERE u32 any_bit(u64 bits) { return nth_bit(bits, below(count_bits(bits))); }

 private:
  u32 state_;
};

// Every loop that waits for another thread goes through one of these, so no kernel can hang.
class Patience {
 public:
  GPUARENA_ANYWHERE explicit Patience(u64 timeout_ns) : timeout_ns_(timeout_ns) {}

  // Pauses, for longer each time, up to `longest_ns`. False once the time is up.
  GPUARENA_ANYWHERE bool wait(u32 longest_ns) {
    const u64 now = nanoseconds();
    if (waits_++ == 0) start_ = now;
    const u32 grown = waits_ < 1024 ? 100 + 2 * waits_ * waits_ : longest_ns;
    pause(grown < longest_ns ? grown : longest_ns);
    // Signed, because a GPU's clock can be set back.
    return static_cast<long long>(now - start_) < static_cast<long long>(timeout_ns_);
  }

  // True now and then: time for the checks that are too dear for every turn.
  GPUARENA_ANYWHERE bool is_due() const { return waits_ % 8 == 7; }

 private:
  u64 timeout_ns_, start_ = 0;
  u32 waits_ = 0;
};

}  // namespace gpuarena::device_detail
