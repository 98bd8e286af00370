// What only a warp exercises, with CPU threads for its lanes.
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <numeric>

#include "workloads.hpp"

using namespace heap_test;
using namespace gpuarena::device_detail;

namespace {

constexpr u32 lanes_per_warp = 7;

struct Warp {
  std::mutex mutex;
  std::condition_variable posted;
  // By receiver and sender.
  std::deque<u64> mail[lanes_per_warp][lanes_per_warp];
};

thread_local Warp *own_warp;
thread_local u32 own_lane;

// `Group`, for lanes that all arrive.
class Lanes {
 public:
  explicit Lanes(u64 key) : members_(lanes_per_warp) {
    std::iota(members_.begin(), members_.end(), 0);
    const std::vector<u64> keys = exchange(key);
    members_.clear();
    for (u32 lane = 0; lane < lanes_per_warp; ++lane) {
      if (lane == own_lane) rank_ = size();
      if (keys[lane] == key) members_.push_back(lane);
    }
  }

  u32 size() const { return static_cast<u32>(members_.size()); }
  u32 rank() const { return rank_; }
  template <class T>
  T from_leader(T value) const {
    return static_cast<T>(exchange(value)[0]);
  }
  void sync() const { exchange(0); }
  u32 united(u32 bits) const {
    for (const u64 more : exchange(bits)) bits |= static_cast<u32>(more);
    return bits;
  }

 private:
  std::vector<u64> exchange(u64 value) const {
    std::unique_lock lock(own_warp->mutex);
    for (const u32 member : members_) own_warp->mail[member][own_lane].push_back(value);
    own_warp->posted.notify_all();
    std::vector<u64> values;
    for (const u32 member : members_) {
      std::deque<u64> &box = own_warp->mail[own_lane][member];
      own_warp->posted.wait(lock, [&] { return !box.empty(); });
      values.push_back(box.front());
      box.pop_front();
    }
    return values;
  }

  std::vector<u32> members_;
  u32 rank_ = 0;
};

}  // namespace

CASE(every_size_gets_the_smallest_class_that_holds_and_aligns_it) {
  for (u32 size = 1; size <= largest_small_block; ++size) {
    const u32 size_class = class_of(size), alignment = size & (0u - size);
    CHECK(size_of(size_class - 1) < size && size <= size_of(size_class));
    CHECK_EQ(size_of(size_class) % alignment, 0u);
  }
  CHECK_EQ(class_of(largest_small_block), class_count - 1);
}

CASE(the_host_measures_every_class_as_kernels_do) {
  const gpuarena::heap heap(new_pool());
  u64 bytes = 0;
  for (u32 size_class = 1; size_class < class_count; ++size_class) {
    CHECK(device_heap(heap.handle()).allocate(size_of(size_class)));
    CHECK_EQ(heap.stats().live_bytes, bytes += size_of(size_class));
  }
}

CASE(lanes_that_ask_together_get_blocks_of_their_own) {
  const gpuarena::heap heap(new_pool());
  const Layout layout(heap.handle());
  Warp warps[2];
  harness::on_threads(2 * lanes_per_warp, [&](size_t thread) {
    own_warp = &warps[thread / lanes_per_warp];
    own_lane = thread % lanes_per_warp;
    // A group may span words of a bitmap, and chunks.
    constexpr u32 sizes[] = {16, 1536, 32 * KiB};
    Stamped slots[48] = {};
    const auto release = [&](const Stamped &slot) {
      CHECK(slot.is_intact(1));
      free_small<Lanes>(layout, reinterpret_cast<u64>(slot.words));
    };
    for (u32 step = 0; step < 600; ++step) {
      const u64 random = mix(thread << 32 | (step + 1));
      Stamped &slot = slots[step < 48 ? step : step % 2 ? random % 48 : step % 48];
      if (step >= 48) release(slot);
      const u32 size = sizes[(step % 4 == 0 ? random >> 8 : step) % 3];
      slot = {static_cast<u64 *>(allocate_small<Lanes>(layout, class_of(size))), size / 8, static_cast<u32>(random >> 32)};
      CHECK(slot.words);
      slot.write(1);
    }
    for (const Stamped &slot : slots) release(slot);
  });
  OK(gpuarena_heap_check(heap.get()));
  CHECK_EQ(heap.stats().live_blocks, 0u);
}

CASE(lanes_that_queue_together_for_large_blocks_get_their_own) {
  const gpuarena::heap heap(new_pool());
  const Layout layout(heap.handle());
  // The tickets wrap around during the test.
  Control &control = layout.control();
  for (auto &queue : control.queues) queue.tickets = 0u - ring_slots;
  for (u32 &turn : control.turns) turn = 0u - ring_slots;
  constexpr u32 threads = 2 * lanes_per_warp, steps = 100, locked = 1 << 8;
  Warp warps[2];
  std::atomic<u32> finished{0};
  harness::on_threads(threads + 1, [&](size_t thread) {
    // One more thread takes slots with no ticket, as the kernels of release 0.1 do.
    if (thread == threads) {
      while (finished != threads) {
        u32 *lock = &control.slots[load(&control.queues[0].tickets) % (ring_slots / 2)].word;
        if (fetch_or(lock, locked) & locked) continue;
        pause(200'000);
        fetch_and(lock, ~locked);
        pause(200'000);
      }
      return;
    }
    own_warp = &warps[thread / lanes_per_warp];
    own_lane = thread % lanes_per_warp;
    for (u32 step = 0; step < steps; ++step) {
      const u32 size = (33 + own_lane) * KiB;
      const Stamped block{reinterpret_cast<u64 *>(Ring(layout).allocate<Lanes>(size, 4).address), size / 8, static_cast<u32>(thread)};
      CHECK(block.words);
      block.write(64);
      Lanes(0).sync();
      CHECK(block.is_intact(64));
      CHECK_EQ(Ring(layout).free<Lanes>(reinterpret_cast<u64>(block.words)), no_fault);
    }
    ++finished;
  });
  OK(gpuarena_heap_check(heap.get()));
  CHECK_EQ(heap.stats().requests, 2 * threads * steps);
  CHECK_EQ(heap.stats().held_bytes, 0u);
}
