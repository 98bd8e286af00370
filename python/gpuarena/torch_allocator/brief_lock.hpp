// A lock for the few instructions that each call spends in a table. It takes one atomic instruction, and std::mutex two.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace gpuarena::pytorch {

class BriefLock {
 public:
  void lock() {
    if (is_held.exchange(true, std::memory_order_acquire)) wait();
  }

  void unlock() { is_held.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> is_held{false};

  // A holder that keeps it long has been preempted, and a yield does not let a thread of lower priority run.
  [[gnu::noinline]] void wait() {
    for (int tries = 0; is_held.load(std::memory_order_relaxed) || is_held.exchange(true, std::memory_order_acquire);)
      ++tries < 100 ? std::this_thread::yield() : std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
};

}  // namespace gpuarena::pytorch
