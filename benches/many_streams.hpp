// Workloads of several threads or streams.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <future>
#include <thread>

#include "trial.hpp"

namespace bench {

// Threads that count their calls until they are told to stop.
class Race {
 public:
  Race(const Platform &platform, size_t threads) : platform_(platform), counters_(threads) {}

  bool goes_on() const { return !stopped_.load(std::memory_order_relaxed); }

  void count(size_t thread, size_t calls) {
    auto &counter = counters_[thread].calls;
    counter.store(counter.load(std::memory_order_relaxed) + calls, std::memory_order_relaxed);
  }

  // Millions of calls a second: the median of five slices, after each thread has begun and a warm-up.
  template <class Body>
  double run(double slice_seconds, Body body) {
    std::vector<std::future<void>> threads;
    for (size_t thread = 0; thread < counters_.size(); ++thread) {
      threads.push_back(std::async(std::launch::async, [this, thread, &body] {
        try {
          platform_.attach_thread();
          body(thread);
        } catch (...) {
          stopped_ = true;
          throw;
        }
      }));
    }
    const std::chrono::duration<double> slice(slice_seconds);
    for (const Counter &counter : counters_) {
      while (counter.calls == 0 && goes_on()) std::this_thread::sleep_for(slice / 10);
    }
    std::this_thread::sleep_for(3 * slice);
    std::vector<double> rates(5);
    for (double &rate : rates) {
      const Stopwatch watch;
      const size_t before = total();
      std::this_thread::sleep_for(slice);
      rate = static_cast<double>(total() - before) / watch.seconds() / 1e6;
    }
    stopped_ = true;
    for (auto &thread : threads) thread.get();
    return quantile(rates, 0.5);
  }

 private:
  struct alignas(128) Counter {
    std::atomic<size_t> calls{0};
  };

  size_t total() const {
    size_t sum = 0;
    for (const Counter &counter : counters_) sum += counter.calls;
    return sum;
  }

  const Platform &platform_;
  std::vector<Counter> counters_;
  alignas(128) std::atomic<bool> stopped_{false};
};

template <class Allocator>
void sixteen_threads(Trial<Allocator> &trial, const char *metric, bool share_stream) {
  constexpr size_t threads = 16, live = 64, count = 4096, batch = 16;
  std::vector<void *> streams(threads, trial.stream(0));
  for (size_t i = 1; !share_stream && i < threads; ++i) streams[i] = trial.stream(i);
  Race race(trial.session.platform, threads);
  trial.report(metric, race.run(trial.seconds(0.015), [&](size_t thread) {
    const auto steps = churn_steps(live, count, 256 * KiB, thread);
    Blocks<Allocator> blocks(trial.allocator, streams[thread], live);
    blocks.fill(steps);
    for (size_t first = 0; race.goes_on(); first = (first + batch) % count) {
      for (size_t i = 0; i < batch; ++i) blocks.apply(steps[live + first + i]);
      race.count(thread, 2 * batch);
    }
  }));
}

// Blocks cross in batches, so that the queue costs next to nothing.
template <class Allocator>
void producer_and_consumer(Trial<Allocator> &trial) {
  constexpr size_t batch = 64, depth = 16, count = 4096;
  const auto sizes = churn_steps(count, 0, 256 * KiB, 4);
  void *const streams[] = {trial.stream(0), trial.stream(1)};
  std::vector<std::array<Block, batch>> queue(depth);
  alignas(128) std::atomic<size_t> produced{0};
  alignas(128) std::atomic<size_t> consumed{0};
  const auto produce = [&] {
    const size_t turn = produced;
    if (turn - consumed == depth) return false;
    size_t next = turn * batch % count;
    for (Block &block : queue[turn % depth]) {
      const size_t size = sizes[next++].size;
      block = {trial.allocator.allocate(size, streams[0]), size};
    }
    produced = turn + 1;
    return true;
  };
  const auto consume = [&] {
    const size_t turn = consumed;
    if (turn == produced) return false;
    for (const Block &block : queue[turn % depth]) trial.allocator.deallocate(block.pointer, block.size, streams[1]);
    consumed = turn + 1;
    return true;
  };
  Race race(trial.session.platform, 2);
  const double rate = race.run(trial.seconds(0.015), [&](size_t thread) {
    while (race.goes_on()) {
      if (thread == 0 ? produce() : consume()) race.count(thread, batch);
    }
  });
  while (consume()) continue;
  trial.report("producer", rate);
}

template <class Allocator>
void streams_in_turn(Trial<Allocator> &trial, size_t count) {
  Allocator &allocator = trial.allocator;
  std::vector<void *> streams(count);
  for (size_t i = 0; i < count; ++i) streams[i] = trial.stream(i);
  const auto round = [&] {
    for (void *stream : streams) allocator.deallocate(allocator.allocate(4 * KiB, stream), 4 * KiB, stream);
  };
  const auto sample = [&] {
    const size_t rounds = Platform::most_streams / count * 2;
    return timed_loop(rounds, trial.seconds(1), 2 * count, [&](size_t) { round(); }).ns_per_call();
  };
  sample();
  trial.report("in-turn", median_within(trial.seconds(0.03), sample));
  if (const auto held = allocator.peak_held()) trial.report("in-turn-held", static_cast<double>(*held) / MiB);
}

// Each stream keeps an input and an output, as a chain of operators does.
template <class Allocator>
void four_streams_of_kernels(Trial<Allocator> &trial) {
  constexpr size_t streams = 4, live = 2, count = 400;
  const Platform &platform = trial.session.platform;
  const auto sizes = churn_steps(count, 0, 32 * MiB, 5);
  std::vector<void *> handles;
  std::deque<Blocks<Allocator>> blocks;
  for (size_t i = 0; i < streams; ++i) {
    handles.push_back(trial.stream(i));
    blocks.emplace_back(trial.allocator, handles[i], live);
  }
  const auto sample = [&] {
    const Stopwatch watch;
    for (size_t i = 0; i < count; ++i) {
      Blocks<Allocator> &own = blocks[i % streams];
      const size_t slot = i / streams % live;
      if (own[slot].pointer) own.free(slot);
      own.allocate(slot, sizes[i].size);
      platform.launch_writer(own[slot].pointer, own[slot].size, handles[i % streams]);
    }
    platform.synchronize();
    return watch.seconds() * 1e3;
  };
  if (Allocator::caches) sample();
  trial.report("kernels", median_within(trial.seconds(0.08), sample));
  if (const auto held = trial.allocator.peak_held()) trial.report("kernels-held", static_cast<double>(*held) / MiB);
}

}  // namespace bench
