// Workloads of one thread on one stream.
#pragma once

#include <malloc.h>
#include <unistd.h>

#include <fstream>

#include "trial.hpp"

namespace bench {

// Long enough for any allocator that caches to finish a cold pass.
constexpr double cold_pass_seconds = 3;

template <class Allocator>
void pairs(Trial<Allocator> &trial, const char *metric, size_t size) {
  Allocator &allocator = trial.allocator;
  void *stream = trial.stream();
  const auto sample = [&] {
    const auto pair = [&](size_t) { allocator.deallocate(allocator.allocate(size, stream), size, stream); };
    return timed_loop(SIZE_MAX, trial.seconds(0.003), 2, pair).ns_per_call();
  };
  if (Allocator::caches) sample();
  trial.report(metric, median_within(trial.seconds(0.03), sample));
}

template <class Allocator>
void warm_churn(Trial<Allocator> &trial) {
  constexpr size_t live = 1000;
  const auto steps = churn_steps(live, 10'000, 4 * MiB, 1);
  Blocks<Allocator> blocks(trial.allocator, trial.stream(), live);
  blocks.fill(steps);
  const auto sample = [&] { return blocks.churn(steps, trial.seconds(0.05)).ns_per_call(); };
  for (int pass = 0; Allocator::caches && pass < 2; ++pass) sample();
  trial.report("churn-1k", median_within(trial.seconds(0.05), sample));
}

// A pass that is cut short favours the peer, whose free lists only get longer.
template <class Allocator>
void cold_churn(Trial<Allocator> &trial) {
  constexpr size_t live = 100'000, count = 100'000;
  const auto steps = churn_steps(live, count, 64 * KiB, 2);
  Blocks<Allocator> blocks(trial.allocator, trial.stream(), live);
  trial.report("fill-100k", blocks.fill(steps).ns_per_call());
  const Lap lap = blocks.churn(steps, trial.seconds(0.4));
  const size_t done = lap.calls / 2;
  trial.report("churn-100k", lap.ns_per_call(), done < count ? "stopped after " + std::to_string(done) + " steps" : "");
}

template <class Allocator>
void warm_replay(Trial<Allocator> &trial, const char *metric, const Script &script, bool with_tail) {
  Blocks<Allocator> blocks(trial.allocator, trial.stream(), script.slots);
  for (int pass = 0; Allocator::caches && pass < 2; ++pass) blocks.play(script, trial.seconds(cold_pass_seconds));
  size_t calls = 0;
  const double ns = median_within(trial.seconds(0.04), [&] {
    const Lap lap = blocks.play(script, trial.seconds(Allocator::caches ? 0.5 : 0.04));
    calls = lap.calls;
    return lap.ns_per_call();
  });
  trial.report(metric, ns, calls < script.calls.size() ? "first " + std::to_string(calls) + " calls" : "");
  if (!with_tail || !Allocator::caches) return;
  std::vector<double> times(script.calls.size());
  for (size_t i = 0; i < times.size(); ++i) {
    const Stopwatch watch;
    blocks.apply(script.calls[i]);
    times[i] = watch.seconds() * 1e9;
  }
  trial.report("tail", quantile(times, 0.999));
}

inline double resident_bytes() {
  malloc_trim(0);
  double pages = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> pages >> resident;
  return resident * static_cast<double>(sysconf(_SC_PAGESIZE));
}

template <class Allocator>
void million_blocks(Trial<Allocator> &trial) {
  void *stream = trial.stream();
  double bytes_per_block = 0;
  const auto time_with = [&](size_t live) {
    const auto steps = churn_steps(live, 300'000, 4 * KiB, 3);
    Blocks<Allocator> blocks(trial.allocator, stream, live);
    const double before = resident_bytes();
    blocks.fill(steps);
    const auto sample = [&] { return blocks.churn(steps, trial.seconds(0.2)).ns_per_call(); };
    sample();
    const double ns = median_within(trial.seconds(0.1), sample);
    bytes_per_block = (resident_bytes() - before) / static_cast<double>(live);
    return ns;
  };
  const double few = time_with(10'000), many = time_with(1'000'000);
  trial.report("live-10k", few);
  trial.report("live-1m", many);
  trial.report("million", many / few);
  trial.report("metadata", bytes_per_block);
}

template <class Allocator>
void cold_blocks(Trial<Allocator> &trial, const char *metric, const std::vector<Step> &steps) {
  void *stream = trial.stream();
  trial.report(metric, median_within(trial.seconds(0.1), [&] {
    Allocator cold(trial.session, 0);
    return Blocks<Allocator>(cold, stream, steps.size()).fill(steps).seconds * 1e3;
  }));
}

// The option is gpuarena's own. A pool that is ready has served a request.
template <class Allocator>
void large_reserve(Trial<Allocator> &trial) {
  Session session = trial.session;
  session.pool_options += ",reserve=75%";
  const Stopwatch watch;
  Allocator reserved(session, 0);
  reserved.deallocate(reserved.allocate(MiB, trial.stream()), MiB, trial.stream());
  trial.report("reserve", watch.seconds() * 1e3);
}

// Unlike a timed pass, this one counts only if it is whole.
template <class Allocator>
void play_whole(Blocks<Allocator> &blocks, const Script &script, double seconds) {
  if (blocks.play(script, seconds).calls < script.calls.size()) throw std::runtime_error("ran out of time");
}

// A pool serves this many passes where their mapping calls are counted.
constexpr int many_passes = 20;

inline size_t limit_for(const Script &script, int percent_live) { return script.peak_live * 100 / static_cast<size_t>(percent_live); }

// A peer plays fewer, because some take seconds for a pass at a limit.
template <class Allocator>
constexpr int passes_for = Allocator::is_gpuarena ? many_passes : 2;

// Returns the mapping calls from the third pass on.
template <class Allocator>
size_t play_many(Allocator &allocator, const Script &script, int passes, double seconds_each) {
  Blocks<Allocator> blocks(allocator, nullptr, script.slots);
  size_t after_two = 0;
  for (int pass = 0; pass < passes; ++pass) {
    play_whole(blocks, script, seconds_each);
    if (pass == 1) after_two = allocator.mapping_calls().value_or(0);
  }
  return allocator.mapping_calls().value_or(0) - after_two;
}

template <class Allocator>
void with_room(Trial<Allocator> &trial, const Script &script) {
  const size_t later_calls = play_many(trial.allocator, script, passes_for<Allocator>, trial.seconds(cold_pass_seconds));
  trial.report("room", 100.0 * static_cast<double>(script.peak_live) / static_cast<double>(*trial.allocator.peak_held()));
  if (trial.allocator.mapping_calls()) trial.report("mapping", static_cast<double>(later_calls));
}

template <class Allocator>
void at_the_limit(const Session &session, const Script &script) {
  Figure figure{"tight", script.name, name_of(StreamKind::Default), std::nullopt, ""};
  try {
    Allocator allocator(session, limit_for(script, 98));
    const Stopwatch watch;
    const size_t later_calls = play_many(allocator, script, passes_for<Allocator>, session.patience * (Allocator::is_gpuarena ? 20 : 1));
    figure.value = watch.seconds() * 1e3;
    if (allocator.mapping_calls()) session.report({"tight-mapping", script.name, figure.stream, later_calls, ""});
  } catch (const std::exception &error) {
    figure.note = error.what();
  }
  session.report(figure);
}

// Returns the milliseconds of a pass in which the GPU writes every new block once.
template <class Allocator>
double written_pass(Allocator &allocator, const Platform &platform, const Script &script) {
  Blocks<Allocator> blocks(allocator, nullptr, script.slots);
  const Stopwatch watch;
  for (const Call &call : script.calls) {
    blocks.apply(call);
    if (!call.frees) platform.fill(blocks[call.slot].pointer, call.size, nullptr);
  }
  platform.synchronize();
  return watch.seconds() * 1e3;
}

template <class Allocator>
void first_and_later_passes(Trial<Allocator> &trial, const Script &script) {
  const auto pass = [&](Allocator &allocator) { return written_pass(allocator, trial.session.platform, script); };
  trial.report("first-pass", pass(trial.allocator));
  pass(trial.allocator);
  trial.report("later-pass", std::min(pass(trial.allocator), pass(trial.allocator)));
  if (!Allocator::is_gpuarena) return;
  Allocator tight(trial.session, limit_for(script, 98));
  pass(tight);
  pass(tight);
  // The two pools take turns, because the cost of a launch drifts by more than they differ.
  trial.report("tight-pass", median_within(trial.seconds(1), [&] { return pass(tight) / pass(trial.allocator); }));
}

}  // namespace bench
