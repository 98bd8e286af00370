// The timed loops. They are templates over the contender, so that each calls its allocator directly.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "scripts.hpp"

namespace bench {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

struct Lap {
  size_t calls;
  double seconds;

  double ns_per_call() const { return seconds * 1e9 / static_cast<double>(calls); }
};

inline double quantile(std::vector<double> values, double share) {
  const auto at = values.begin() + static_cast<ptrdiff_t>(share * static_cast<double>(values.size()));
  std::nth_element(values.begin(), at, values.end());
  return *at;
}

// The median of nine samples, or of as few as three once `seconds` have passed. The count is always odd.
template <class Sample>
double median_within(double seconds, Sample sample) {
  std::vector<double> samples;
  const Stopwatch watch;
  do samples.push_back(sample());
  while (samples.size() < 3 || samples.size() % 2 == 0 || (samples.size() < 9 && watch.seconds() < seconds));
  return quantile(samples, 0.5);
}

// Runs `body(i)` for each i below `count`, or until `seconds` have passed. The clock is read too seldom to count.
template <class Body>
Lap timed_loop(size_t count, double seconds, size_t calls_per_turn, Body body) {
  constexpr size_t batch = 256;
  const Stopwatch watch;
  for (size_t i = 0;;) {
    for (const size_t end = std::min(count, i + batch); i < end; ++i) body(i);
    const double elapsed = watch.seconds();
    if (i == count || elapsed > seconds) return {i * calls_per_turn, elapsed};
  }
}

struct Block {
  void *pointer = nullptr;
  size_t size = 0;
};

// The live blocks of one stream, by slot.
template <class Allocator>
class Blocks {
 public:
  Blocks(Allocator &allocator, void *stream, size_t slots) : allocator_(allocator), stream_(stream), blocks_(slots) {}
  Blocks(const Blocks &) = delete;
  ~Blocks() noexcept(false) { clear(); }

  const Block &operator[](size_t slot) const { return blocks_[slot]; }

  void allocate(size_t slot, size_t size) { blocks_[slot] = {allocator_.allocate(size, stream_), size}; }

  void free(size_t slot) {
    allocator_.deallocate(blocks_[slot].pointer, blocks_[slot].size, stream_);
    blocks_[slot].pointer = nullptr;
  }

  void apply(const Call &call) { call.frees ? free(call.slot) : allocate(call.slot, call.size); }

  void apply(const Step &step) {
    free(step.slot);
    allocate(step.slot, step.size);
  }

  Lap play(const Script &script, double seconds) {
    const Lap lap = timed_loop(script.calls.size(), seconds, 1, [&](size_t i) { apply(script.calls[i]); });
    clear();
    return lap;
  }

  Lap fill(const std::vector<Step> &steps) {
    const Stopwatch watch;
    for (size_t slot = 0; slot < blocks_.size(); ++slot) allocate(slot, steps[slot].size);
    return {blocks_.size(), watch.seconds()};
  }

  // Looks ahead so that a miss in this table is not charged to the allocator.
  Lap churn(const std::vector<Step> &steps, double seconds) {
    const Step *first = steps.data() + blocks_.size();
    const size_t count = steps.size() - blocks_.size();
    return timed_loop(count, seconds, 2, [&](size_t i) {
      __builtin_prefetch(&blocks_[first[std::min(i + 8, count - 1)].slot]);
      apply(first[i]);
    });
  }

 private:
  // In address order, because a free list takes quadratic time over any other.
  void clear() {
    const auto live_end = std::partition(blocks_.begin(), blocks_.end(), [](const Block &b) { return b.pointer; });
    std::sort(blocks_.begin(), live_end, [](const Block &a, const Block &b) { return a.pointer < b.pointer; });
    for (size_t slot = 0; slot < blocks_.size() && blocks_[slot].pointer; ++slot) free(slot);
  }

  Allocator &allocator_;
  void *stream_;
  std::vector<Block> blocks_;
};

}  // namespace bench
