// What torch.cuda.memory_stats reports for one device.
#pragma once

#include "blocks.hpp"
#include "pools.hpp"

namespace gpuarena::pytorch {

constexpr size_t all_sizes = 0, small_sizes = 1, large_sizes = 2;

class Statistics {
 public:
  // Counts the allocation or the free of a block, which may be a private pool's. Returns the bytes now allocated.
  size_t count(const Block &block, bool is_new) {
    const std::lock_guard lock(mutex);
    const auto count_under = [&, size = block.size, rounded = block.rounded()](size_t sizes) {
      change(own.allocation[sizes], 1, is_new);
      change(own.allocated_bytes[sizes], rounded, is_new);
      change(own.requested_bytes[sizes], size, is_new);
    };
    count_under(all_sizes);
    count_under(block.is_large() ? large_sizes : small_sizes);
    return own.allocated_bytes[all_sizes].current;
  }

  void count_failure(bool is_final) {
    const std::lock_guard lock(mutex);
    ++(is_final ? own.num_ooms : own.num_alloc_retries);
  }

  // Counts a segment that a private pool takes from the default pool, or gives back.
  void count_segment(int64_t bytes) { in_segments += bytes; }

  // Completes `stats`, which come from PyTorch's allocator and so cover only the private pools. `pool` is all zero for
  // a device that is not in use.
  DeviceStats complete(DeviceStats stats, const gpuarena_stats &pool) {
    const std::lock_guard lock(mutex);
    // Reserved less allocated is what PyTorch could still use, so the live blocks of other libraries are left out.
    const int64_t ordinary = own.requested_bytes[all_sizes].current - stats.requested_bytes[all_sizes].current;
    const int64_t others = std::max<int64_t>(pool.live_bytes - ordinary - in_segments, 0);
    const int64_t beside_pool = stats.reserved_bytes[all_sizes].current - in_segments - others;
    auto &reserved = own.reserved_bytes[all_sizes];
    const int64_t growth = pool.held_bytes + beside_pool - reserved.current;
    change(reserved, std::abs(growth), growth > 0);
    reserved.peak = std::max<int64_t>(reserved.peak, pool.peak_held_bytes + beside_pool);

    stats.allocation = stats.active = own.allocation;
    stats.allocated_bytes = stats.active_bytes = own.allocated_bytes;
    stats.requested_bytes = own.requested_bytes;
    // The pool keeps no memory apart for small blocks.
    stats.reserved_bytes[small_sizes] = {};
    stats.reserved_bytes[all_sizes] = stats.reserved_bytes[large_sizes] = reserved;
    stats.num_ooms += own.num_ooms;
    stats.num_alloc_retries += own.num_alloc_retries;
    return stats;
  }

  void reset_peaks() {
    const std::lock_guard lock(mutex);
    for_each([](auto &stat) { stat.reset_peak(); });
  }

  void reset_totals() {
    const std::lock_guard lock(mutex);
    for_each([](auto &stat) { stat.reset_accumulated(); });
    own.num_ooms = own.num_alloc_retries = 0;
  }

 private:
  BriefLock mutex;
  DeviceStats own;
  std::atomic<int64_t> in_segments{0};

  template <class Stat>
  static void change(Stat &stat, size_t amount, bool up) {
    up ? stat.increase(amount) : stat.decrease(amount);
  }

  template <class Action>
  void for_each(Action action) {
    for (auto *stats : {&own.allocation, &own.allocated_bytes, &own.requested_bytes, &own.reserved_bytes})
      for (auto &stat : *stats) action(stat);
  }
};

}  // namespace gpuarena::pytorch
